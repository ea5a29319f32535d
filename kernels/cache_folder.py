"""The one folder that latentserve writes to: compiled kernels and converted models."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("LATENTSERVE_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "latentserve"
