"""Pages that outlive eviction and restarts."""

import errno
import logging
import os
import threading
from dataclasses import replace

import pytest
from filelock import FileLock

from latentserve.model.errors import ModelError
from latentserve.service.engine.kv_cache.disk import BoundedFolder
from latentserve.service.engine.request import Request
from tests.service.requests import alone, bits, request, run, tokens

MINE = "d" * 40 + ".png"
ASKED = request(300, max_tokens=20)


@pytest.fixture
def restart(new_engine, tmp_path):
    def answers(requests, kind="dense", **options):
        engine = new_engine(kind, prefix_cache_dir=str(tmp_path), **options)
        completions = run(engine, requests)
        engine.disk_store.writer.shutdown()
        return completions

    return answers


def files(folder):
    return sorted((one for one in (folder / "latentserve-pages").iterdir() if len(one.name) > 9), key=os.path.getmtime)


@pytest.mark.parametrize(
    ("kind", "options"), [("v32", {}), ("llama", {"kv_cache_dtype": "int8"}), ("gemma4_text", {}), ("qwen3_next", {})]
)
def test_a_later_turn_hits_after_a_restart_with_the_same_bits(new_engine, restart, kind, options):
    (first,) = restart([ASKED], kind, **options)
    turn = Request([*ASKED.prompt, *(token.id for token in first.tokens), 7], 5, ignore_eos=True)
    second, again = restart([turn, ASKED], kind, threads=2, max_num_seqs=3, **options)
    run(warm := new_engine(kind, **options), [ASKED])
    assert [second.cached_tokens, again.cached_tokens] == [one.cached_tokens for one in run(warm, [turn, ASKED])]
    assert second.cached_tokens >= 288
    assert [bits(second), bits(again)] == alone(new_engine(kind, enable_prefix_caching=False, **options), [turn, ASKED])


def test_pages_outlive_eviction(new_engine, tmp_path):
    engine = new_engine(prefix_cache_dir=str(tmp_path), kv_cache_tokens=336)
    (first,) = run(engine, [ASKED])
    engine.disk_store.writer.submit(int).result()
    run(engine, [request(320, seed=1)])
    (again,) = run(engine, [ASKED])
    assert (again.cached_tokens, bits(again)) == (288, bits(first))


def test_another_owner_salt_or_fingerprint_misses(restart, tmp_path):
    restart([ASKED])
    others = restart([replace(ASKED, owner="other"), replace(ASKED, cache_salt="other")]) + restart([ASKED], "yarn")
    assert [one.cached_tokens for one in others] == [0, 0, 0]
    assert not any(
        path.stat().st_mode & 0o077
        for path in (tmp_path / "latentserve-pages", *(tmp_path / "latentserve-pages").iterdir())
    )


@pytest.mark.parametrize("harm", ["flipped", "cut", "emptied", "lengthened", "another's"])
def test_a_harmed_file_is_a_miss_and_is_written_again(restart, tmp_path, harm):
    (first,) = restart([ASKED])
    contents = [path.read_bytes() for path in files(tmp_path)]
    for path, data, other in zip(files(tmp_path), contents, [*contents[1:], contents[0]], strict=True):
        flipped = bytes([data[0] ^ 1]) + data[1:]
        path.write_bytes(
            {"flipped": flipped, "cut": data[:-9], "emptied": b"", "lengthened": data + b"0"}.get(harm, other)
        )
    (second,), (third,) = restart([ASKED]), restart([ASKED])
    assert (second.cached_tokens, third.cached_tokens) == (0, 288) and bits(first) == bits(second) == bits(third)


def test_two_servers_keep_one_folder_to_its_size_under_ten_times_as_much(new_engine, tmp_path):
    (tmp_path / "latentserve-pages").mkdir()
    (tmp_path / "latentserve-pages" / MINE).write_text("kept")
    engines = [new_engine(prefix_cache_dir=str(tmp_path), prefix_cache_gb=3e-4) for _ in range(2)]
    for seed in range(20):
        run(engines[seed % 2], [request(300, seed)])
        with engines[0].disk_store.folder.lock:
            assert sum(path.stat().st_blocks * 512 for path in (tmp_path / "latentserve-pages").iterdir()) <= 3e5
    for engine in engines:
        engine.disk_store.writer.submit(int).result()
    assert run(engines[0], [request(300, 19)])[0].cached_tokens and (tmp_path / "latentserve-pages" / MINE).exists()


def test_steps_go_on_while_a_write_hangs_and_a_page_that_was_reused_meanwhile_is_not_written(
    new_engine, tmp_path, restart
):
    engine, stuck = new_engine(prefix_cache_dir=str(tmp_path), kv_cache_tokens=336), threading.Event()
    engine.disk_store.writer.submit(stuck.wait)
    first, _ = run(engine, [ASKED]) + run(engine, [Request(tokens(330, 1), 1)])
    stuck.set()
    engine.disk_store.writer.shutdown()
    (again,) = restart([ASKED])
    assert (again.cached_tokens, bits(again)) == (0, bits(first))


def test_a_size_that_holds_no_page_is_refused(restart):
    with pytest.raises(ValueError, match="--prefix-cache-gb is too small"):
        restart([], prefix_cache_gb=1e-6)


def test_a_full_disk_is_one_line_in_the_log(restart, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(BoundedFolder, "write", full)
    with caplog.at_level(logging.WARNING):
        assert restart([ASKED])[0].finish_reason == "length"
    assert caplog.text.count("No space left") == 1


def test_a_folder_that_cannot_be_made_stops_the_start(new_engine, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ModelError, match="Choose another --prefix-cache-dir"):
        new_engine(prefix_cache_dir=str(tmp_path / "file"))


def test_a_lock_that_another_process_keeps_is_given_up_on_and_is_tried_again_later(
    new_engine, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("latentserve.service.engine.kv_cache.disk.LOCK_TIMEOUT", 0.1)
    with FileLock(tmp_path / "latentserve-pages" / "lock"):
        run(engine := new_engine(prefix_cache_dir=str(tmp_path)), [ASKED])
        assert engine.disk_store.flush(60) and not files(tmp_path)
    assert caplog.text.count("another process keeps its lock") == 1
    run(engine, [request(40, seed=1)])
    assert engine.disk_store.flush(60) and files(tmp_path)
