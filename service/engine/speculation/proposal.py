"""The guesses that one stream offers for a step, as a chain: each counts only if those before it are right."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from latentserve.service.engine.grammar.matcher import Allowed, Matcher
from latentserve.service.engine.speculation.guesses import Guess, Odds, forced


@dataclass
class Proposal:
    odds: Odds
    most: int
    least_chance: float  # below this, no row repays its cost
    matcher: Matcher | None  # the stream's own, until a guess needs a copy
    guesses: list[Guess] = field(default_factory=list)
    chances: list[float] = field(
        default_factory=list
    )  # of each guess, with all before it. The last guess may lack one.
    allowed: list[Allowed] = field(default_factory=list)  # by the grammar, after each guess
    closed: bool = False

    @property
    def chance(self) -> float:
        return self.chances[-1] if self.chances else 1

    def extend(self, guesses: Iterable[Guess]) -> None:
        """Take a source's guesses for as long as they may pay, and then whatever the grammar forces."""
        for guess in guesses:
            if not self.add(guess):
                break
        while not self.closed and self.matcher and (token := self.matcher.forced()) is not None:
            self.add(forced(token))

    def add(self, guess: Guess) -> bool:
        """Whether its source may go on. A token that the grammar forces takes the place of another."""
        taken = guess
        if self.matcher and (token := self.matcher.forced()) is not None:
            taken = forced(token)
        elif self.matcher and not self.matcher.permits(guess.token):
            return False
        self.guesses.append(taken)
        chance = self.chance * self.odds.of(taken)
        if chance < self.least_chance or not self._pass(taken.token):
            self.closed = True
        else:
            self.chances.append(chance)
            self.closed = len(self.chances) == self.most
        return not self.closed and taken.token == guess.token

    def _pass(self, token: int) -> bool:
        """Whether the grammar goes on after the token. An end or a fault is left for the stream itself to meet."""
        if not self.matcher:
            return True
        self.matcher = self.matcher if self.allowed else self.matcher.fork()
        if not self.matcher.goes_on_after(token):
            return False
        self.allowed.append(self.matcher.allowed())
        return True
