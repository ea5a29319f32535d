"""How a server's process ends."""

import gc
import signal

from filelock import FileLock

from tests.end_to_end.servers import serving


def test_sighup_drains_and_a_locked_page_folder_does_not_outlast_the_timeout(checkpoint, tmp_path):
    flags = "--dtype", "float32", "--prefix-cache-dir", tmp_path, "--shutdown-delay", 2, "--shutdown-timeout", 0
    body = {"prompt": [5] * 40, "max_tokens": 20, "ignore_eos": True, "stream": True}
    with serving(checkpoint("dense"), tmp_path / "log", *flags) as server:
        server.answer(prompt=[5], max_tokens=1)
        with FileLock(tmp_path / "latentserve-pages" / "lock"):
            with server.stream("POST", "/generate", json=body) as stream:
                server.process.send_signal(signal.SIGHUP)
                assert b'"finish_reason":"length"' in stream.read()
            assert server.process.wait(60) == 0
    assert "Shutting down" in server.log.read_text() and "pages were not written" in server.log.read_text()


def test_a_server_that_has_closed_leaves_no_object_frozen(start):
    held = start()
    held.running()
    assert gc.get_freeze_count() > 0
    held.close()
    assert gc.get_freeze_count() == 0
