"""The chat page and the diagnostics page, in a real browser."""

import json
import mimetypes
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.end_to_end.servers import program

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--no-proxy-server"]
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}


@contextmanager
def chromium():
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)


@contextmanager
def new_page(browser, root, **options):
    """A page that must throw nothing, run no script of a user's, and ask for nothing outside `root`."""
    with browser.new_context(**options) as context:
        page = context.new_page()
        faults = []
        urls = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: urls.append(request.url))
        yield page
        assert (faults, page.evaluate("window.ran")) == ([], None)
        assert [url for url in urls if not url.startswith((f"{root}/", "data:"))] == []


def use_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def sign_in(page, root):
    page.goto(f"{root}/diagnostics")
    use_key(page, "secret")
    expect(page.locator("#machine")).to_contain_text("cpu backend")


class View:
    def __init__(self, page, name):
        page.get_by_role("link", name=name).press("Enter")
        self.section = page.locator(f"[data-view={name.lower()}]")
        self.alert = self.section.locator("[role=alert]")
        self.result = self.section.locator(".result")
        self.figures = self.result.locator("dd")
        expect(self.section).to_be_visible()

    def field(self, label):
        text, number = (self.section.get_by_role(role, name=label, exact=True) for role in ("textbox", "spinbutton"))
        return text.or_(number)

    def fill(self, **by_label):
        for label, text in by_label.items():
            self.field(label.replace("_", " ")).fill(text)

    def choose(self, label, option):
        self.section.get_by_role("combobox", name=label).select_option(option)

    def press(self, button):
        self.section.get_by_role("button", name=button).press("Enter")

    def wait(self):
        expect(self.section.locator("form")).not_to_have_attribute("aria-busy", "true")

    def run(self, button, **by_label):
        self.fill(**by_label)
        self.press(button)
        self.wait()

    def column(self, index):
        return self.result.locator(f"td:nth-child({index})")

    def expect_dimmed(self, dimmed=True):
        expect(self.result.locator("> *").last).to_have_css("filter", "grayscale(1)" if dimmed else "none")


class Chat:
    """The chat page. `requests` has the body of each request for an answer."""

    def __init__(self, page):
        self.page = page
        self.box = page.get_by_role("textbox", name="Message", exact=True)
        self.model = page.get_by_role("combobox", name="Model")
        self.questions = page.get_by_role("article", name="You")
        self.answers = page.get_by_role("article", name="Answer")
        self.text = self.answers.last.locator(".text")
        self.titles = page.locator("#sidebar li a")
        self.requests = []
        page.on("request", lambda request: request.method == "POST" and self.requests.append(request.post_data_json))

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def configure(self, **by_label):
        self.button("Settings").press("Enter")
        for label, text in by_label.items():
            self.page.get_by_label(label.replace("_", " ")).fill(text)
        self.button("Save").press("Enter")

    def send(self, text):
        expect(self.button("Send")).to_be_enabled()
        self.box.fill(text)
        self.box.press("Control+Enter")
        expect(self.box).to_be_empty()

    def wait(self):
        expect(self.button("Retry")).to_be_enabled()

    def ask(self, text):
        self.send(text)
        self.wait()

    def attach(self, name, data):
        file = {"name": name, "mimeType": mimetypes.guess_type(name)[0], "buffer": data}
        with self.page.expect_file_chooser() as chooser:
            self.button("Attach a picture").click()
        chooser.value.set_files(file)

    def script_answer(self, text):
        """Have the next answer be `text`, which no tiny model could write."""
        chunk = {"choices": [{"delta": {"content": text}, "token_ids": [5], "finish_reason": "stop"}]}
        body = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
        self.page.route("**/v1/chat/completions", lambda route: route.fulfill(body=body), times=1)

    def add_to_requests(self, **fields):
        def change(route):
            route.continue_(post_data=json.dumps(route.request.post_data_json | fields))

        self.page.route("**/v1/chat/completions", change)
