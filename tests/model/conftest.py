import functools

import pytest

from tests.model.checkpoints import write_checkpoint


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of one kind of checkpoint. Tests share it, so they leave it as it is."""
    return functools.cache(lambda kind: write_checkpoint(tmp_path_factory.mktemp(kind), kind))
