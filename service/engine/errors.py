"""The two ways in which one request fails while the others go on."""


class RequestError(ValueError):
    """A request is refused for bad input. `field` names the part of it that is at fault."""

    def __init__(self, field: str, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.field = field
        self.code = code


class AnswerError(RuntimeError):
    """An answer that has begun cannot go on. `field` names the part of the request that is at fault, if any is."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field
