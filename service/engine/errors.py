"""The two ways in which one request fails while the others go on."""


class RequestError(ValueError):
    """Bad input. `field` names the part of the request at fault."""

    def __init__(self, field: str, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.field, self.code = field, code


class AnswerError(RuntimeError):
    """One answer cannot go on. The others are not affected. `field` is the part of the request at fault, if any."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field
