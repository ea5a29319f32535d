import pytest


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """Keep the folders that stand for GGUF files out of the shared cache."""
    monkeypatch.setattr("latentserve.model.loader.gguf.cache_folder", lambda: tmp_path / "cache")
