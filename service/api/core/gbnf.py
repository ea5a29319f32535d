"""Reading a grammar in GBNF or Lark with llguidance's converter, in bounded time."""

import re
from typing import Any

from llguidance.gbnf_to_lark import GrammarParser, RuleNode, resolve

from latentserve.model.grammar.deadline import check_time
from latentserve.model.grammar.errors import SchemaError

# llguidance's own test lets the indent span lines, which takes quadratic time on blank ones and holds the GIL.
LARK_START = re.compile(r"^[^\S\n]*(%llguidance\b|start\s*:)", re.MULTILINE)


class _TimedRules(dict[str, RuleNode]):
    """`resolve` may go over all the rules once for each of them, so every pass checks the time limit."""

    def values(self) -> Any:
        check_time()
        return super().values()


def as_lark(grammar: str) -> str:
    if LARK_START.search(grammar):
        return grammar
    try:
        rules = _TimedRules(GrammarParser().parse(grammar))
        resolve(rules)
        return "\n".join(["%llguidance {}", *map(str, rules.values())])
    except SchemaError:
        raise
    except Exception as error:  # the converter raises nothing narrower
        raise SchemaError(f"cannot be read: {error}") from error
