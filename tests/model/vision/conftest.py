import functools

import pytest

from tests.model.vision.checkpoints import write_vision_checkpoint


@pytest.fixture(scope="session")
def vision_checkpoint(tmp_path_factory):
    """The folder of one family's checkpoint. Tests share it, so they leave it as it is."""
    return functools.cache(lambda kind: write_vision_checkpoint(tmp_path_factory.mktemp(kind), kind))
