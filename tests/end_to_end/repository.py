"""The repository's own files, which some tests read."""

from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests" / "released"  # files that earlier releases wrote
COMPOSE = yaml.safe_load((ROOT / "docker-compose.yml").read_text())
SHUTDOWN_DELAY = COMPOSE["services"]["replica"]["environment"]["LATENTSERVE_SHUTDOWN_DELAY"]
