"""The page over a server that has a wrong kernel and a NaN among its weights, and that stops and starts."""

import math
import re
import shutil
import signal
import subprocess
import sys

import pytest
from playwright.sync_api import expect
from safetensors.torch import load_file, save_file

from tests.end_to_end.pages import View, chromium, new_page
from tests.end_to_end.servers import wait_until


class Faulty:
    """A server that keeps its port from one start to the next, and is loading until `loaded` exists."""

    def __init__(self, folder):
        self.folder = folder
        self.log = folder / "log"
        self.loaded = folder / "loaded"
        self.port = "0"

    def start(self):
        self.loaded.unlink(missing_ok=True)
        command = sys.executable, "-m", "tests.end_to_end.faulty_server", self.loaded, "serve", self.folder
        flags = "--port", self.port, "--threads", "1", "--dtype", "float32", "--attention-backend", "cpu"
        with self.log.open("w") as log:
            self.process = subprocess.Popen([*command, *flags, "--shutdown-delay", "600"], stdout=log, stderr=log)
        self.url, self.port = wait_until(self._address).groups()

    def _address(self):
        assert self.process.poll() is None, self.log.read_text()
        return re.search(r"Listening on (\S+:(\d+)),", self.log.read_text())

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="module")
def faulty(checkpoint, tmp_path_factory):
    folder = shutil.copytree(checkpoint("dense"), tmp_path_factory.mktemp("faulty") / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.mlp.down_proj.weight"][5, 2] = math.nan
    save_file(tensors, folder / "model.safetensors")
    server = Faulty(folder)
    try:
        server.start()
        server.loaded.touch()
        yield server
    finally:
        server.kill()


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, faulty):
    with new_page(browser, faulty.url) as page:
        page.goto(f"{faulty.url}/diagnostics")
        expect(page.locator("#machine")).to_contain_text("cpu backend")
        yield page


def test_a_wrong_kernel_is_named(page):
    view = View(page, "Kernels")
    view.choose("Kernel", "attend_expanded")
    view.run("Check")
    expect(view.result.locator("h3 .bad")).to_have_text(re.compile(r"^(\d+) of \1 cases are wrong$"))
    expect(view.result.locator("tbody tr").first).to_contain_text("wrongattend_expandedcausal")
    expect(view.result.locator(".good")).to_have_count(0)
    view.choose("Kernel", "")
    view.press("Check")
    expect(view.section.get_by_role("progressbar")).to_be_visible()
    view.wait()
    expect(view.result.locator("h3 .bad")).to_have_text(re.compile(r"^\d of \d\d cases are wrong$"))
    assert set(view.result.locator("tr:has(.bad) code").all_text_contents()) == {"attend_expanded"}


def test_a_nan_is_traced_to_its_call_and_shown_in_the_next_layer(page):
    view = View(page, "Trace")
    view.run("Trace")
    expect(view.figures.locator(".bad")).to_have_text("layer 0, linear")
    expect(view.result.locator("td .bad").first).to_have_text("nan at [0, 5]")

    view = View(page, "Attention")
    view.run("Show", Layer="1")
    view.result.get_by_role("application").focus()
    expect(page.locator("#weight")).to_contain_text("gives NaN")
    expect(view.result.locator(".legend")).to_contain_text("NaN")


def test_the_page_follows_a_stop_and_a_restart(page, browser, faulty):
    status = page.locator("#status")
    view = View(page, "Kernels")
    view.choose("Kernel", "norm")
    view.run("Check")
    trace = View(page, "Trace")

    faulty.process.send_signal(signal.SIGSTOP)
    expect(status).to_contain_text("The server cannot be reached.")
    faulty.process.send_signal(signal.SIGCONT)
    expect(status).to_be_hidden()
    view.expect_dimmed(False)

    faulty.process.terminate()
    expect(status).to_contain_text("The server is shutting down.")
    faulty.kill()
    expect(status).to_contain_text("The server cannot be reached.")
    expect(page.locator("#load dd")).to_have_text(["\N{EN DASH}"] * 4)
    trace.run("Trace")
    expect(trace.alert).to_have_text("The server cannot be reached.")

    faulty.start()
    expect(status).to_contain_text("The server is loading its model.")
    with new_page(browser, faulty.url) as late:
        late.goto(f"{faulty.url}/diagnostics#mask")
        expect(late.locator("#status")).to_contain_text("The server is loading its model.")
        faulty.loaded.touch()
        expect(View(late, "Mask").figures.first).to_have_text("1,984")
        expect(late.locator("#status")).to_be_hidden()

    expect(status).to_be_hidden()
    expect(trace.alert).to_be_hidden()
    expect(page.locator("#load dd")).to_have_text(["0", "0", "0%", "0"])
    view = View(page, "Kernels")
    view.expect_dimmed()
    view.run("Check")
    expect(view.result).to_contain_text("All 2 cases agree with float64")
    view.expect_dimmed(False)
