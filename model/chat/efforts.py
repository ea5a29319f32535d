"""From a client's reasoning effort to the nearest one that a chat template takes."""

from collections.abc import Callable
from typing import Any

from latentserve.model.chat.template import ChatError

OFF = "none"
DEFAULT_LEVEL = "medium"
LEVELS = "minimal", "low", "medium", "high", "xhigh", "max"


class Efforts:
    """The values of `reasoning_effort` that a template takes, found by rendering a sample with each."""

    def __init__(self, render: Callable[..., str]) -> None:
        """`render` renders a sample history with the variables that it is given."""
        self._render = render
        # Some templates print any word that they are given, so only one that refuses some is known to take `none`.
        self._refuses_unknown_efforts = self._prompt("sample_effort") is None
        self._levels = [level for level in LEVELS if self._prompt(level) is not None]
        prompt_when_off = self._prompt(OFF) if self._refuses_unknown_efforts else None
        self._accepts_off = prompt_when_off is not None
        self._is_off_by_default = self._accepts_off and prompt_when_off == self._prompt(None)

    def variables(self, thinking: bool | None, effort: str | None) -> dict[str, Any]:
        """Return the template's variables for what a client asked. None leaves a setting to the template."""
        if effort == OFF:
            thinking = False
        settings = {
            "enable_thinking": thinking,
            "thinking": thinking,
            "reasoning_effort": self._effort(thinking, effort),
        }
        return {name: value for name, value in settings.items() if value is not None}

    def _effort(self, thinking: bool | None, effort: str | None) -> str | None:
        if thinking is False and self._accepts_off:
            return OFF
        if effort in LEVELS:
            return self._nearest(effort)
        is_custom = effort and effort != OFF
        if is_custom and (not self._refuses_unknown_efforts or self._prompt(effort) is not None):
            return effort
        return self._nearest(DEFAULT_LEVEL) if thinking and self._is_off_by_default else None

    def _nearest(self, level: str) -> str | None:
        """Return the nearest level that the template takes. Of two that are equally near, the higher wins."""
        wanted = LEVELS.index(level)
        return min(reversed(self._levels), key=lambda taken: abs(LEVELS.index(taken) - wanted), default=None)

    def _prompt(self, effort: str | None) -> str | None:
        """Render the sample with this effort, or return None if the template refuses it."""
        variables = {} if effort is None else {"reasoning_effort": effort}
        try:
            return self._render(enable_thinking=True, thinking=True, **variables)
        except ChatError:
            return None
