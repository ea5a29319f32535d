import pytest
from playwright.sync_api import expect, sync_playwright

from tests.end_to_end.servers import program

MARKUP = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--no-proxy-server"]


@pytest.fixture
def page(server):
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)
        # Without the page's policy, so that it is the page's own code that keeps text as text.
        page, faults, urls = browser.new_page(bypass_csp=True), [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(f"{server.url}/diagnostics")
        yield page
        assert (faults, page.evaluate("window.ran")) == ([], None)
        assert all(url.startswith(server.url) for url in urls)
        browser.close()


def open_view(page, name):
    page.get_by_role("link", name=name).press("Enter")
    view = page.locator(f"[data-view={name.lower()}]")
    expect(view).to_be_visible()
    return view


def test_every_view_from_the_keyboard(page, server):
    expect(page.get_by_role("alert")).to_contain_text("API key")
    page.get_by_label("API key").fill("secret")
    page.keyboard.press("Enter")
    expect(page.locator("#machine")).to_contain_text("cpu backend")

    view = open_view(page, "Generate")
    view.get_by_label("Most tokens").fill("20")
    view.get_by_label("Prompt").fill(MARKUP)
    page.keyboard.press("Control+Enter")
    expected = server.answer(messages=[{"role": "user", "content": MARKUP}], max_tokens=20)
    expect(view).to_contain_text(f"({expected['finish_reason']})")
    assert page.locator("#answer").text_content() == expected["text"]

    view = open_view(page, "Mask")
    view.get_by_label("Mask").first.select_option("causal")
    view.get_by_label("Queries").fill("128")
    view.get_by_label("Keys").fill("139")
    page.keyboard.press("Enter")
    expect(view.locator("dd")).to_have_text(["364", "556", "35%", "1,112 bytes"])
    view.get_by_label("Queries").fill("140")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("q_lens[0] is 140")

    view = open_view(page, "Attention")
    view.get_by_label("Prompt").fill(MARKUP)
    page.keyboard.press("Control+Enter")
    expect(view.locator(".rows")).to_have_text(MARKUP.replace(" ", "·"))
    for _ in MARKUP:
        view.get_by_role("application").press("ArrowUp")
        page.keyboard.press("ArrowLeft")
    expect(page.locator("#weight")).to_have_text('Query 0 "<" gives 1.0000 to key 0 "<".')
    expect(view.locator("form")).not_to_have_attribute("aria-busy", "true")

    view = open_view(page, "Kernels")
    view.get_by_role("combobox", name="Kernel").select_option("norm")
    view.get_by_role("button", name="Check").press("Enter")
    expect(view).to_contain_text("All 2 cases agree with float64")
    view.get_by_label("Queries").press("Enter")
    expect(view.locator(".bar")).to_have_count(2)

    view = open_view(page, "Trace")
    view.get_by_label("Prompt").fill(MARKUP)
    page.keyboard.press("Control+Enter")
    expect(view.locator("dd").nth(1)).to_have_text("21")
