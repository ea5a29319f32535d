"""A manifest lists the SHA-256 of each file in a folder of the cache, so that later damage to one is found."""

import json
from pathlib import Path

from latentserve.kernels.staging import PARTIAL, staged
from latentserve.model.digest import file_digest

MANIFEST = ".sha256"


def write_manifest(folder: Path) -> None:
    """Record the folder's files as they are now. Links are left out, because their targets are not the folder's."""
    digests = {
        path.relative_to(folder).as_posix(): file_digest(path)
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not path.is_symlink() and not path.name.endswith((MANIFEST, PARTIAL))
    }
    with staged(folder / MANIFEST, durable=True) as staging:
        staging.write_text(json.dumps(digests, indent=2))


def matches_manifest(folder: Path) -> bool:
    """Return whether the folder has a manifest, and still has every listed file with its listed digest."""
    try:
        digests = json.loads((folder / MANIFEST).read_bytes())
        return isinstance(digests, dict) and all(file_digest(folder / name) == digests[name] for name in digests)
    except (OSError, ValueError):
        return False
