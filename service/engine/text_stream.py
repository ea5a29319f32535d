"""Tokens' bytes to pieces of text, holding back half a character and whatever may become a stop string."""

import codecs
from collections.abc import Sequence

LONGEST_MARK = 64


class TextStream:
    def __init__(self, stops: Sequence[str], until: Sequence[str] = ()) -> None:
        """No stop counts once one of `until` has been written."""
        self.stops, self.until = stops, until
        self.recent = ""  # the end of the text before `held`, where one of `until` may have begun
        self.decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.held = ""
        self.stopped: str | None = None

    def push(self, data: bytes) -> str:
        """The text that is now certain. After a stop string, `stopped` is that string and nothing is held."""
        text = self.held + self.decoder.decode(data)
        # The stop that ends first wins, so the result does not depend on how the text is cut into tokens.
        matches = [(at + len(stop), at) for stop in self.stops if (at := text.find(stop)) >= 0]
        if any(mark in self.recent + text[: min(matches)[0] if matches else None] for mark in self.until):
            self.stops, self.until, matches = (), (), []
        if matches:
            end, start = min(matches)
            self.held, self.stopped = "", text[start:end]
            return text[:start]
        certain = next((at for at in range(len(text)) if self._may_stop(text[at:])), len(text))
        self.held, self.recent = text[certain:], (self.recent + text[:certain])[-LONGEST_MARK:]
        return text[:certain]

    def flush(self) -> str:
        """At the end. A character that was cut short is dropped."""
        text, self.held = self.held, ""
        return text

    def _may_stop(self, ending: str) -> bool:
        return any(stop.startswith(ending) for stop in self.stops)
