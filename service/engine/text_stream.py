"""Tokens' bytes to pieces of text, holding back half a character and whatever may become a stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stops: Sequence[str]) -> None:
        self.stops = stops
        self.decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.held = ""
        self.stopped = False

    def push(self, data: bytes) -> str:
        """The text that is now certain. After a stop string, `stopped` is true and nothing is held."""
        text = self.held + self.decoder.decode(data)
        # The stop that ends first wins, so the result does not depend on how the text is cut into tokens.
        if matches := [(at + len(stop), at) for stop in self.stops if (at := text.find(stop)) >= 0]:
            self.held, self.stopped = "", True
            return text[: min(matches)[1]]
        certain = next((at for at in range(len(text)) if self._may_stop(text[at:])), len(text))
        self.held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        """At the end. A character that was cut short is dropped."""
        text, self.held = self.held, ""
        return text

    def _may_stop(self, ending: str) -> bool:
        return any(stop.startswith(ending) for stop in self.stops)
