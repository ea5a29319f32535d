"""The ways in which a schema is refused."""


class SchemaError(ValueError):
    """Its message goes on from "The schema in FIELD"."""


class Unenforceable(SchemaError):
    """Only a strict schema is refused for it."""

    def __init__(self, part: str) -> None:
        super().__init__(f"has {part}, which cannot be enforced token by token. Leave it out, and check it after.")


class TooComplex(SchemaError):
    def __init__(self) -> None:
        super().__init__("makes too large a grammar. Many patternProperties, and anyOf within allOf, cost the most.")
