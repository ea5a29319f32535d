"""The disk tier: pages that outlive eviction and restarts."""

import errno
import logging
import os
import threading
from dataclasses import replace

import pytest
from filelock import FileLock

from latentserve.model.errors import ModelError
from latentserve.service.engine.kv_cache.disk import BoundedFolder
from latentserve.service.engine.request import Completion, Request
from tests.service.requests import alone, bits, output_ids, request, run, tokens

ASKED = request(300, max_tokens=20)


@pytest.fixture
def run_after_restart(new_engine, tmp_path):
    """A function that runs requests on a new engine, which shares only the folder with earlier ones."""

    def run_on_new_engine(requests, kind="dense", **options):
        engine = new_engine(kind, prefix_cache_dir=str(tmp_path), **options)
        completions = run(engine, requests)
        engine.disk_store.writer.shutdown()
        return completions

    return run_on_new_engine


@pytest.fixture
def folder(tmp_path):
    """Where an engine whose `prefix_cache_dir` is `tmp_path` keeps its files."""
    return tmp_path / "latentserve-pages"


def page_files(folder):
    return sorted((path for path in folder.iterdir() if path.name not in ("lock", "tally")), key=os.path.getmtime)


def cached_tokens(completions):
    return [completion.cached_tokens for completion in completions]


@pytest.mark.parametrize(
    ("kind", "options"), [("v32", {}), ("llama", {"kv_cache_dtype": "int8"}), ("gemma4_text", {}), ("qwen3_next", {})]
)
def test_a_later_turn_hits_after_a_restart_with_the_same_bits(new_engine, run_after_restart, kind, options):
    (first,) = run_after_restart([ASKED], kind, **options)
    requests = [Request([*ASKED.prompt, *output_ids(first), 7], 5, ignore_eos=True), ASKED]
    restarted = run_after_restart(requests, kind, threads=2, max_num_seqs=3, **options)
    never_restarted = new_engine(kind, **options)
    run(never_restarted, [ASKED])
    assert cached_tokens(restarted) == cached_tokens(run(never_restarted, requests))
    assert restarted[0].cached_tokens >= 288
    assert list(map(bits, restarted)) == alone(new_engine(kind, enable_prefix_caching=False, **options), requests)


def test_pages_outlive_eviction(new_engine, tmp_path):
    engine = new_engine(prefix_cache_dir=str(tmp_path), kv_cache_tokens=336)
    (first,) = run(engine, [ASKED])
    assert engine.disk_store.flush(60)
    run(engine, [request(320, seed=1)])
    (again,) = run(engine, [ASKED])
    assert again.cached_tokens == 288
    assert bits(again) == bits(first)


def test_another_owner_salt_or_fingerprint_misses_and_the_files_are_private(run_after_restart, folder):
    run_after_restart([ASKED])
    assert cached_tokens(run_after_restart([replace(ASKED, owner="other"), replace(ASKED, cache_salt="x")])) == [0, 0]
    assert cached_tokens(run_after_restart([ASKED], "yarn")) == [0]
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))


@pytest.mark.parametrize("damage", ["flipped", "cut", "emptied", "lengthened", "another's"])
def test_a_damaged_file_is_a_miss_and_is_written_again(run_after_restart, folder, damage):
    (first,) = run_after_restart([ASKED])
    paths = page_files(folder)
    contents = [path.read_bytes() for path in paths]
    for index, (path, data) in enumerate(zip(paths, contents, strict=True)):
        damaged = {
            "flipped": bytes([data[0] ^ 1]) + data[1:],
            "cut": data[:-9],
            "emptied": b"",
            "lengthened": data + b"0",
            "another's": contents[index - 1],
        }
        path.write_bytes(damaged[damage])
    (second,) = run_after_restart([ASKED])
    (third,) = run_after_restart([ASKED])
    assert cached_tokens([second, third]) == [0, 288]
    assert bits(first) == bits(second) == bits(third)


def test_two_servers_keep_one_folder_to_its_size_under_ten_times_as_much(new_engine, tmp_path, folder):
    folder.mkdir()
    users_file = folder / ("d" * 40 + ".png")
    users_file.write_text("kept")
    engines = [new_engine(prefix_cache_dir=str(tmp_path), prefix_cache_gb=3e-4) for _ in range(2)]
    for seed in range(20):
        run(engines[seed % 2], [request(300, seed)])
        with engines[0].disk_store.folder.lock:
            assert sum(path.stat().st_blocks * 512 for path in folder.iterdir()) <= 3e5
    assert all(engine.disk_store.flush(60) for engine in engines)
    assert run(engines[0], [request(300, 19)])[0].cached_tokens
    assert users_file.exists()


def test_steps_go_on_while_a_write_hangs_and_a_page_reused_meanwhile_is_not_written(
    new_engine, tmp_path, run_after_restart
):
    engine = new_engine(prefix_cache_dir=str(tmp_path), kv_cache_tokens=336)
    released = threading.Event()
    engine.disk_store.writer.submit(released.wait)
    (first,) = run(engine, [ASKED])
    run(engine, [Request(tokens(330, 1), 1)])
    released.set()
    engine.disk_store.writer.shutdown()
    (again,) = run_after_restart([ASKED])
    assert again.cached_tokens == 0
    assert bits(again) == bits(first)


def test_a_size_that_holds_no_page_is_refused(run_after_restart):
    with pytest.raises(ValueError, match="--prefix-cache-gb is too small"):
        run_after_restart([], prefix_cache_gb=1e-6)


def test_a_full_disk_is_one_line_in_the_log(run_after_restart, monkeypatch, caplog):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(BoundedFolder, "write", fail)
    with caplog.at_level(logging.WARNING):
        assert run_after_restart([ASKED])[0].finish_reason == "length"
    assert caplog.text.count("No space left") == 1


def test_a_folder_that_cannot_be_made_stops_the_start(new_engine, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ModelError, match="Choose another --prefix-cache-dir"):
        new_engine(prefix_cache_dir=str(tmp_path / "file"))


def test_a_lock_that_another_process_keeps_is_given_up_on_and_tried_again_later(
    new_engine, tmp_path, folder, monkeypatch, caplog
):
    monkeypatch.setattr("latentserve.service.engine.kv_cache.disk.LOCK_TIMEOUT", 0.1)
    with FileLock(folder / "lock"):
        engine = new_engine(prefix_cache_dir=str(tmp_path))
        run(engine, [ASKED])
        assert engine.disk_store.flush(60)
        assert not page_files(folder)
    assert caplog.text.count("another process keeps its lock") == 1
    run(engine, [request(40, seed=1)])
    assert engine.disk_store.flush(60)
    assert page_files(folder)


@pytest.mark.parametrize("kind", ["dense", "gemma4_text", "qwen3_next"])
def test_a_reset_under_a_running_request_leaves_it_whole_and_nothing_to_hit(new_engine, tmp_path, kind):
    engine = new_engine(kind, prefix_cache_dir=str(tmp_path))
    (first,) = run(engine, [ASKED])
    again = Completion(ASKED)
    for event in engine.stream([ASKED]):
        again.add(event)
        if len(again.tokens) == 2:
            engine.reset_prefix_cache().result()
    assert again.cached_tokens
    assert bits(again) == bits(first)
    assert engine.disk_store.flush(60)
    assert cached_tokens(run(engine, [ASKED])) == [0]


def test_no_page_is_read_while_the_files_wait_to_be_deleted(new_engine, tmp_path):
    engine = new_engine(prefix_cache_dir=str(tmp_path))
    run(engine, [ASKED])
    resume = threading.Event()
    assert engine.disk_store.flush(60)
    engine.disk_store.writer.submit(resume.wait, 60)
    engine.reset_prefix_cache()
    assert cached_tokens(run(engine, [ASKED])) == [0]
    resume.set()
