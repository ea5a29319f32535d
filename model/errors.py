"""The errors that loading a model raises."""


class ModelError(ValueError):
    """A model cannot be served. The message names the cause."""


class DamagedFile(ModelError):
    """A model's file is damaged, and another download or copy may put it right."""
