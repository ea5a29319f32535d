"""The grammar of arguments that have tags of their own. A string stands bare, up to the tag that ends it."""

from latentserve.model.chat.syntaxes import ANYTHING, Tags, heading_pattern, literal, pattern
from latentserve.model.schemas.branch import Branch, Schema
from latentserve.model.schemas.characters import bare
from latentserve.model.schemas.document import Document
from latentserve.model.schemas.members import Key, Members
from latentserve.model.schemas.rules import Rules, Spelling
from latentserve.model.schemas.values import CALL, Values


class TaggedRules:
    def __init__(self, rules: Rules, document: Document, tags: Tags) -> None:
        self.rules, self.document, self.tags, self.end = rules, document, tags, literal(tags.end)
        self.holds_end = f"{ANYTHING}{self.end}{ANYTHING}"
        self.spelling, self.json = Spelling(rules, bare), Values(rules, document, CALL, barred=self.holds_end)

    def rule(self, objects: list[Branch], closer: str) -> str | None:
        if not self.tags.not_string:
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
        tags, branches = self.tags, self.document.branches(*schemas)
        compounds = [compound for branch in branches for compound in self.json.compounds(branch)]
        scalars = [scalar for branch in branches for scalar in self.json.scalars(branch, tags.pythons_too)]
        if tags.not_string:
            ways = {
                tags.value: self._ways(self._strings(branches, []), []),
                tags.not_string: self._ways(scalars, compounds),
            }
        else:
            ways = {tags.value: self._ways(scalars + self._strings(branches, compounds), compounds)}
        endings = "|".join(map(heading_pattern, ways))
        name = f"({key.allowed}) & ~/{ANYTHING}({endings}){ANYTHING}/" + f" & ~({key.excluded})" * bool(key.excluded)
        headed = [
            self.rules.terminal(f"/{pattern(tags.key)}/ ({name}) /{heading_pattern(ending)}/") + f" ({' | '.join(own)})"
            for ending, own in ways.items()
            if own
        ]
        return rf"({' | '.join(headed)}) /\n/?" if headed else None

    def _strings(self, branches: list[Branch], compounds: list[tuple[str, str]]) -> list[str]:
        """The lexer does not go back, so a value's first character must tell a free string from a list or the like."""
        lookalike = rf"/\s*({'|'.join(first for first, _ in compounds)}){ANYTHING}/"
        exact, texts = self.document.strict and all(branch.parts for branch in branches), []
        for branch in branches:
            if (text := self.spelling.strings(branch)) and compounds and branch.listed is None:
                text = f"{text} & ~{lookalike}" if exact else f"{text} | {lookalike}"
            texts += [text] if text else []
        return texts

    def _ways(self, texts: list[str], compounds: list[tuple[str, str]]) -> list[str]:
        ways = [f"{rule} /{self.end}/" for _, rule in compounds]
        if texts:
            whole = self.rules.terminal(f"(({' | '.join(texts)}) & ~/{self.holds_end}/) /{self.end}/")
            ways.append(self.rules.rule(whole, "[lazy]"))
        return ways
