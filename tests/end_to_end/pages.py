"""The diagnostics page in a real browser."""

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
        assert [url for url in urls if not url.startswith(f"{root}/")] == []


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
