"""The grammar of GLM's arguments. Each has tags of its own, and a string stands bare, up to the tag that ends it."""

from latentserve.model.chat.arguments import AN_OBJECT
from latentserve.model.chat.syntaxes import ANYTHING, ARGUMENT_END, ARGUMENT_KEY, ARGUMENT_VALUE, literal, pattern
from latentserve.model.schemas.branch import Branch, Schema
from latentserve.model.schemas.characters import bare
from latentserve.model.schemas.document import Document
from latentserve.model.schemas.members import Key, Members
from latentserve.model.schemas.rules import Rules, Spelling
from latentserve.model.schemas.values import CALL, Values

END, KEY_END = literal(ARGUMENT_END), literal(ARGUMENT_VALUE.split()[0])
HOLDS_END = f"{ANYTHING}{END}{ANYTHING}"


class TaggedRules:
    def __init__(self, rules: Rules, document: Document) -> None:
        self.rules, self.document = rules, document
        self.spelling, self.json = Spelling(rules, bare), Values(rules, document, CALL, barred=HOLDS_END)

    def rule(self, schema: Schema, closer: str) -> str | None:
        objects = self.document.branches(schema, AN_OBJECT)
        self._check_readable(objects)
        members = Members(self.document, self.spelling, self._argument, "", f"/{literal(closer)}/", ordered=False)
        ways = list(filter(None, map(members.rule, objects)))
        return self.rules.rule(" | ".join(ways)) if ways else None

    def _check_readable(self, objects: list[Branch]) -> None:
        """A reader does not know which of several objects a call is, so `1` must be a string in all or in none."""
        for name in {name for one in objects[1:] and objects for named in one.all("properties") for name in named}:
            kinds = (
                {kind for way in self.document.branches(*one.member(name)) for kind in way.kinds} for one in objects
            )
            if len(distinct := {frozenset(own) for own in kinds if own}) > 1 and any(
                "string" in own for own in distinct
            ):
                self.document.lacks(f"alternatives that disagree on whether {name!a} is a string")

    def _argument(self, key: Key, schemas: tuple[Schema, ...]) -> str | None:
        if not (ways := self._ways(self.document.branches(*schemas))):
            return None
        name = rf"({key.allowed}) & ~/{ANYTHING}{KEY_END}{ANYTHING}/" + f" & ~({key.excluded})" * bool(key.excluded)
        heading = self.rules.terminal(f"/{pattern(ARGUMENT_KEY)}/ ({name}) /{pattern(ARGUMENT_VALUE)}/")
        return rf"{heading} ({' | '.join(ways)}) /\n/?"

    def _ways(self, branches: list[Branch]) -> list[str]:
        """The lexer does not go back, so a value's first character must tell a free string from a list or the like."""
        compounds = [compound for branch in branches for compound in self.json.compounds(branch)]
        texts = [scalar for branch in branches for scalar in self.json.scalars(branch)]
        lookalike = rf"/\s*({'|'.join(first for first, _ in compounds)}){ANYTHING}/"
        exact = self.document.strict and all(branch.parts for branch in branches)
        for branch in branches:
            if (text := self.spelling.strings(branch)) and compounds and branch.listed is None:
                text = f"{text} & ~{lookalike}" if exact else f"{text} | {lookalike}"
            texts += [text] if text else []
        ways = [f"{rule} /{END}/" for _, rule in compounds]
        if texts:
            whole = self.rules.terminal(f"(({' | '.join(texts)}) & ~/{HOLDS_END}/) /{END}/")
            ways.append(self.rules.rule(whole, "[lazy]"))
        return ways
