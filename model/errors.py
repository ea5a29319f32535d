"""The errors that loading a model raises."""


class ModelError(ValueError):
    """A model that cannot be served. The message names the cause."""


class DamagedFile(ModelError):
    """A file that another download or copy may put right."""
