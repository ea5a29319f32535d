"""The chat page, in a real browser."""

import base64
import io
import json
import re
import shutil
import threading
import tomllib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from latentserve.service.api.options import KeyOptions
from latentserve.service.engine.options import EngineOptions
from tests.end_to_end.agents import leaning
from tests.end_to_end.pages import PHONE, Chat, chromium, new_page, use_key
from tests.end_to_end.proxy import proxying
from tests.end_to_end.repository import ROOT
from tests.end_to_end.servers import serving, wait_until
from tests.model.image_files import data_url, saved
from tests.model.vision.checkpoints import picture

PAGES = ROOT / "service/api/pages"
MARKUP = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'>"
HOSTILE = """
<script>window.ran = 1</script><img src=x onerror="window.ran = 1">
<svg onload="window.ran = 1"><image href="REMOTE/svg"/></svg>
<iframe src="REMOTE/frame"></iframe><link rel=stylesheet href="REMOTE/css"><style>@import "REMOTE/import";</style>
<video poster="REMOTE/poster"></video><base href="REMOTE/"><meta http-equiv=refresh content="0; url=REMOTE/refresh">
<p style="background: url(REMOTE/style)" id=composer onclick="window.ran = 1">styled</p>
<form action="REMOTE/form"><input></form>
<a href="javascript:window.ran = 1">raw</a> <a href="/docs">ours</a>

![inline](REMOTE/inline?secret) ![by reference][1] ![x" onerror="window.ran = 1](REMOTE/"onerror="window.ran=1)
![data](data:image/png;base64,AAAA) [a](javascript:window.ran=1) [b](JaVa&#x53;cript:window.ran=1)
<javascript:window.ran=1>
[c](data:text/html,x) [d](/v1/models) [e](REMOTE/link "\\" onmouseover=\\"window.ran = 1")

[1]: REMOTE/reference

```"><img/src=REMOTE/language>
</code></pre><img src="REMOTE/fence">
```

```html
</code></pre><img src="REMOTE/highlighted">
```
"""
MARKDOWN = """## Sums

3. **Three**, and `a < b`

| Name | Count |
| --- | ---: |
| One | 1 |

```python
def add(a, b):
    return a + b  # LONG
```
""".replace("LONG", "wide " * 40)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def deployed(vision_checkpoint, tmp_path_factory):
    """A client of the shipped proxy, before a server that has a key, a small context and no diagnostics."""
    logs = tmp_path_factory.mktemp("chat")
    flags = "--dtype", "float32", "--served-model-name", "tiny", "--api-key", "secret", "--max-model-len", 256
    with (
        serving(vision_checkpoint("qwen3_vl"), logs / "server", *flags, "--no-diagnostics") as server,
        proxying(logs / "proxy", server, server) as proxy,
    ):
        proxy.headers["Authorization"] = "Bearer secret"
        yield proxy


@contextmanager
def signed_in(browser, url, **options):
    with new_page(browser, url, **options) as page:
        page.goto(url)
        page.get_by_label("Remember it").check()
        use_key(page, "secret")
        chat = Chat(page)
        expect(chat.model).to_be_enabled()
        chat.configure(Temperature="0", Most_tokens="6")
        yield chat


@pytest.fixture
def chat(browser, deployed):
    with signed_in(browser, deployed.url) as chat:
        yield chat


@pytest.fixture
def remote():
    """Another origin, on loopback. Its `paths` are those that it was asked for."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            mock.paths.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.paths = []
        mock.url = f"http://127.0.0.1:{mock.server_port}"
        threading.Thread(target=mock.serve_forever, args=[0.01]).start()
        yield mock
        mock.shutdown()


def user(content):
    return {"role": "user", "content": content}


def answer_to(server, *messages):
    """Return the assistant's message under the settings of `signed_in`."""
    body = {"model": "tiny", "messages": messages, "temperature": 0, "max_tokens": 6}
    content = server.answer("/v1/chat/completions", **body)["choices"][0]["message"]["content"]
    return {"role": "assistant", "content": content}


def test_a_conversation_from_the_keyboard_outlives_a_reload(chat, deployed):
    complaints = []
    chat.page.on("console", lambda message: complaints.append(message.text))
    chat.configure(System_prompt="Be brief.")
    chat.box.press_sequentially("Hi")
    chat.box.press("Shift+Enter")
    chat.box.press_sequentially("you\n")
    chat.wait()
    facts = ["tiny", re.compile(r"^[\d.]+ tokens/s$"), "6 tokens", re.compile(r"^first in [\d.]+ s$")]
    expect(chat.answers.locator(".facts span")).to_have_text(facts)
    expect(chat.answers).to_contain_text("The answer reached its limit of tokens.")
    expect(chat.box).to_be_focused()
    expect(chat.titles).to_have_text(["Hi you"])

    chat.page.reload()
    chat.ask(MARKUP)
    opening = [{"role": "system", "content": "Be brief."}, user("Hi\nyou")]
    assert chat.requests[-1]["messages"] == [*opening, answer_to(deployed, *opening), user(MARKUP)]
    expect(chat.questions.locator(".bubble")).to_have_text(["Hi you", MARKUP])
    assert complaints == []


def test_an_edit_or_a_retry_adds_a_version_and_keeps_the_old_one(chat):
    for question, answer in (("One", "First"), ("Two", "Second")):
        chat.script_answer(answer)
        chat.ask(question)
    chat.script_answer("Again")
    chat.button("Retry").click()
    expect(chat.answers.locator(".text")).to_have_text(["First", "Again"])
    assert chat.requests[-1] == chat.requests[-2]

    edit = chat.questions.first.get_by_role("button", name="Edit")
    editor = chat.page.get_by_label("Edited message")
    edit.press("Enter")
    editor.press("Escape")
    expect(edit).to_be_focused()
    edit.press("Enter")
    chat.script_answer("Other")
    editor.press_sequentially(" more\n")
    expect(chat.answers.locator(".text")).to_have_text(["Other"])
    assert chat.requests[-1]["messages"] == [user("One more")]

    chat.button("Previous version").press("Enter")
    expect(chat.answers.locator(".text")).to_have_text(["First", "Again"])
    expect(chat.questions.first.get_by_role("button", name="Next version")).to_be_focused()
    chat.button("Previous version").press("Enter")
    expect(chat.page.locator(".version")).to_have_text(["1 / 2", "1 / 2"])
    chat.ask("Three")
    assert [turn["content"] for turn in chat.requests[-1]["messages"]] == ["One", "First", "Two", "Second", "Three"]


def test_conversations_are_listed_in_every_tab_and_deleted(chat, deployed):
    other = Chat(chat.page.context.new_page())
    other.page.goto(deployed.url)
    expect(other.model).to_be_enabled()
    chat.ask(MARKUP)
    chat.page.get_by_role("link", name="New chat").click()
    expect(chat.questions).to_have_count(0)
    chat.ask("Second")
    assert chat.requests[-1]["messages"] == [user("Second")]
    expect(other.titles).to_have_text(["Second", MARKUP])

    other.titles.first.click()
    expect(other.questions).to_have_text(["Second"])
    other.ask("More")
    expect(chat.questions).to_have_text(["Second", "More"])
    chat.page.once("dialog", lambda dialog: dialog.accept())
    chat.button("Delete Second").click()
    for tab in (chat, other):
        expect(tab.titles).to_have_text([MARKUP])
        expect(tab.questions).to_have_count(0)


def test_an_answer_streams_stops_and_goes_on_out_of_sight(browser, start):
    held = start().ready()
    step = held.engine.step
    steps = threading.Semaphore(3)
    held.engine.step = lambda **options: steps.acquire() and step(**options)
    held.go.set()
    try:
        with new_page(browser, held.client.url) as page:
            page.goto(held.client.url)
            chat = Chat(page)
            chat.add_to_requests(logit_bias={held.client.answer("/tokenize", prompt="a")["tokens"][0]: 100})
            chat.send("Hi")
            expect(chat.text).to_have_text("aaa")
            expect(chat.answers).to_contain_text("tokens/s")
            expect(chat.button("Retry")).to_be_disabled()

            page.get_by_role("link", name="New chat").click()
            expect(chat.button("Send")).to_be_visible()
            steps.release()
            chat.titles.click()
            expect(chat.text).to_have_text("aaaa")
            chat.button("Stop").click()
            expect(chat.answers).to_contain_text("Stopped.")
            steps.release()
            wait_until(lambda: held.open_count() == 0)

            chat.send("Go on")
            expect(chat.button("Stop")).to_be_visible()
            page.keyboard.press("Escape")
            expect(chat.answers.last).to_contain_text("Stopped.")
            assert chat.requests[-1]["messages"] == [
                user("Hi"),
                {"role": "assistant", "content": "aaaa"},
                user("Go on"),
            ]
    finally:
        steps.release(1000)


def test_reasoning_is_folded_and_can_be_turned_off(browser, hermes):
    with new_page(browser, hermes.url) as page:
        page.goto(hermes.url)
        chat = Chat(page)
        chat.add_to_requests(logit_bias=leaning(hermes, **{"<think>": 100}), max_tokens=4)
        chat.ask("Why?")
        reasoning = chat.answers.locator(".reasoning .markdown")
        expect(reasoning).to_be_hidden()
        page.get_by_text("Reasoning", exact=True).press("Enter")
        expect(reasoning).to_have_text("<think>" * 3)  # the first one opened it
        expect(chat.text).to_be_empty()

        chat.button("Settings").click()
        page.get_by_label("think first").uncheck()
        chat.button("Save").click()
        chat.ask("Why?")
        assert [request.get("reasoning_effort") for request in chat.requests] == [None, "none"]
        expect(chat.button("Attach a picture")).to_be_disabled()


def test_a_model_is_picked_and_loads_when_asked(browser, checkpoint, tmp_path):
    first, second = (shutil.copytree(checkpoint("dense"), tmp_path / name) for name in ("first", "second"))
    with (
        serving(first, tmp_path / "log", second, "--dtype", "float32", "--max-loaded-models", 1) as server,
        new_page(browser, server.url) as page,
    ):
        page.goto(server.url)
        chat = Chat(page)
        loaded = chat.model.locator("[label=Loaded] option")
        expect(chat.model.locator("option")).to_have_text(["first", "second"])
        expect(loaded).to_have_text(["first"])
        chat.configure(Temperature="0", Most_tokens="2")
        chat.ask("Hi")
        chat.model.select_option(label="second")
        chat.ask("And you?")
        expect(loaded).to_have_text(["second"])
        assert [request["model"] for request in chat.requests] == [str(first), str(second)]
        expect(chat.answers).to_contain_text([re.compile(f"{name}.*2 tokens") for name in ("first", "second")])

        chat.model.select_option(label="first")
        page.reload()
        expect(chat.model).to_have_value(str(second))  # a conversation goes on with its last model
        page.goto(server.url)
        expect(chat.model).to_have_value(str(first))


def test_a_picture_goes_with_the_same_bytes_in_every_turn(chat, deployed):
    file = saved(picture(40, 24))
    chat.attach("notes.png", b"not a picture")
    expect(chat.page.get_by_role("alert")).to_have_text("notes.png is not a picture that this browser can read.")
    for name in ("wrong.png", "right.png"):
        chat.attach(name, file)
    chat.button("Remove wrong.png").click()
    chat.ask("What is this?")
    chat.page.reload()
    expect(chat.questions.get_by_role("img", name="right.png")).to_have_js_property("naturalWidth", 40)
    chat.ask("And?")
    image = {"type": "image_url", "image_url": {"url": data_url(file)}}
    question = user([image, {"type": "text", "text": "What is this?"}])
    assert chat.requests[-1]["messages"] == [question, answer_to(deployed, question), user("And?")]


def test_a_picture_can_be_pasted_or_dropped(chat):
    give = """(box, bytes) => {
        const holding = (name) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], name, { type: "image/png" }));
            return transfer;
        };
        box.dispatchEvent(new ClipboardEvent("paste", { clipboardData: holding("pasted.png") }));
        box.dispatchEvent(new DragEvent("drop", { dataTransfer: holding("dropped.png"), bubbles: true }));
    }"""
    chat.box.evaluate(give, list(saved(picture(40, 24))))
    chat.ask("")
    expect(chat.answers).to_contain_text("6 tokens")
    assert chat.questions.get_by_role("img").evaluate_all("all => all.map(one => one.alt)") == [
        "pasted.png",
        "dropped.png",
    ]
    expect(chat.titles).to_have_text(["A picture"])


def test_a_large_photograph_is_sent_smaller_and_upright(chat):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    chat.attach("photo.jpg", saved(Image.new("RGB", (4096, 1024)), "JPEG", exif=exif))
    chat.script_answer("Dark")
    chat.ask("What is this?")
    url = chat.requests[0]["messages"][0]["content"][0]["image_url"]["url"]
    assert Image.open(io.BytesIO(base64.b64decode(url.removeprefix("data:image/jpeg;base64,")))).size == (512, 2048)


def test_a_chat_goes_on_past_the_context_and_a_refusal_can_be_edited(chat):
    for number in range(4):
        chat.ask(str(number) * 100)
        expect(chat.answers.last).to_contain_text("6 tokens")
    chat.ask("9" * 300)
    expect(chat.answers.last.get_by_role("alert")).to_contain_text("256")
    chat.button("Edit").click()
    chat.page.get_by_label("Edited message").fill("9")
    chat.page.keyboard.press("Enter")
    expect(chat.answers.last).to_contain_text("6 tokens")


def test_the_page_waits_for_the_server_and_keeps_half_an_answer(chat):
    chat.page.route("**/v1/models", lambda route: route.abort(), times=1)
    chat.page.reload()
    expect(chat.page.get_by_role("status")).to_contain_text("The server cannot be reached.")
    half = 'data: {"choices": [{"delta": {"content": "Half"}, "token_ids": [5], "finish_reason": null}]}\n\n'
    chat.page.route("**/v1/chat/completions", lambda route: route.fulfill(body=half))
    chat.ask("Hi")
    expect(chat.page.get_by_role("status")).to_be_hidden()
    expect(chat.text).to_have_text("Half")
    expect(chat.answers.get_by_role("alert")).to_contain_text("broke before the answer was finished")


def test_a_key_is_remembered_only_on_request(chat):
    chat.button("Settings").click()
    chat.button("Forget the API key").click()
    use_key(chat.page, "wrong")
    expect(chat.page.get_by_role("alert")).to_have_text("That key was not accepted.")
    use_key(chat.page, "secret")
    expect(chat.box).to_be_focused()
    chat.page.reload()
    expect(chat.page.get_by_label("needs its API key")).to_be_visible()


def test_a_key_that_is_no_admins_chats_with_its_model_and_cannot_diagnose(browser, start, checkpoint):
    others = [("llama", EngineOptions(str(checkpoint("llama")), dtype="float32", threads=1))]
    url = start(others=others, named_keys={"ada": KeyOptions("secret", models=["llama"])}).running().url
    with signed_in(browser, url) as chat:
        expect(chat.model.get_by_role("option")).to_have_text(["llama"])
        chat.add_to_requests(max_tokens=3, ignore_eos=True)
        chat.ask("Hi")
        expect(chat.answers.locator(".facts")).to_contain_text("3 tokens")
        chat.page.goto(f"{url}/diagnostics")
        use_key(chat.page, "secret")
        expect(chat.page.locator("#key").get_by_role("alert")).to_have_text("This page needs an admin's key.")


def test_a_browser_that_keeps_nothing_can_still_chat(browser, deployed):
    with new_page(browser, deployed.url) as page:
        page.add_init_script("indexedDB.open = () => { throw new DOMException('', 'SecurityError'); }")
        page.goto(deployed.url)
        use_key(page, "secret")
        chat = Chat(page)
        chat.script_answer("Hello")
        chat.ask("Hi")
        expect(chat.text).to_have_text("Hello")
        expect(page.get_by_role("alert")).to_have_text("This browser is not keeping conversations (SecurityError).")


def test_markdown_and_code_fit_a_phone(browser, deployed):
    with signed_in(browser, deployed.url, permissions=["clipboard-read"], **PHONE) as chat:
        chat.script_answer(MARKDOWN * 4)
        chat.box.press_sequentially("Add\nthem")
        chat.button("Send").tap()
        chat.wait()
        assert chat.requests[0]["messages"] == [user("Add\nthem")]
        expect(chat.text.get_by_role("heading")).to_have_text(["Sums"] * 4)
        expect(chat.text.locator("ol[start='3'] code").last).to_have_text("a < b")
        expect(chat.text.get_by_role("cell", name="1").last).to_have_css("text-align", re.compile("right"))
        expect(chat.text.locator(".code").last.locator(".hljs-keyword")).to_have_text(["def", "return"])
        for name in ("Retry", "Send", "Settings"):
            expect(chat.button(name)).to_be_in_viewport(ratio=1)
        assert chat.page.locator("#scroller").evaluate("box => box.scrollWidth") <= 360
        chat.button("Copy the code").tap()
        assert chat.page.evaluate("navigator.clipboard.readText()") == re.search(r"python\n(.*\n.*)", MARKDOWN)[1]

        expect(chat.titles).to_be_hidden()
        chat.button("Conversations").tap()
        chat.titles.tap()
        expect(chat.titles).to_be_hidden()


@pytest.mark.parametrize("parser_passes_html", [False, True], ids=["the parser", "the sanitiser alone"])
def test_hostile_markdown_is_inert_without_the_policy(browser, deployed, remote, parser_passes_html):
    with signed_in(browser, deployed.url, bypass_csp=True) as chat:
        if parser_passes_html:
            source = (PAGES / "static/chat/markdown.js").read_text().replace("html: false", "html: true")
            chat.page.route("**/markdown.js", lambda route: route.fulfill(body=source, content_type="text/javascript"))
            chat.page.reload()
        chat.script_answer(HOSTILE.replace("REMOTE", remote.url))
        chat.ask("Hi")
        assert ("<script>window.ran = 1</script>" in chat.text.text_content()) != parser_passes_html
        expect(chat.text.get_by_role("link", name="Image: inline")).to_have_attribute("rel", "noreferrer")
        expect(chat.text.locator("pre").last).to_have_text(f'</code></pre><img src="{remote.url}/highlighted">')

        written = chat.text.locator(":not(.caption *)")
        assert set(written.evaluate_all("all => all.map(one => one.localName)")) <= {
            *("p", "br", "a", "div", "pre", "code", "span")
        }
        assert set(written.evaluate_all("all => all.flatMap(one => one.getAttributeNames())")) == {
            *("href", "target", "rel", "title", "class", "dir", "data-language")
        }
        origins = chat.text.locator("[href]:not(use)").evaluate_all("all => all.map(link => link.origin)")
        assert set(origins) == {remote.url}
    assert remote.paths == []


def test_the_policy_alone_stops_scripts_and_other_origins(browser, deployed, remote):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(deployed.url)
        attempts = """async (url) => {
            const outcome = (attempt) => Promise.resolve().then(attempt).then(() => "allowed", (error) => error.name);
            return [
                await outcome(() => Object.assign(new Image(), { src: `${url}/image` }).decode()),
                await outcome(() => fetch(`${url}/fetch`, { mode: "no-cors" })),
                await outcome(() => import(`${url}/module.js`)),
                await outcome(() => (document.body.innerHTML = "<img src=x onerror='window.ran = 1'>")),
            ];
        }"""
        assert page.evaluate(attempts, remote.url) == ["EncodingError", "TypeError", "TypeError", "TypeError"]
        assert remote.paths == []
        page.goto(f"{remote.url}/visit")
        assert "/visit" in remote.paths


def test_behind_a_path_prefix(browser, hermes):
    root = f"{hermes.url}/prefix"
    with new_page(browser, root) as page:
        page.route(f"{root}/**", lambda route: route.continue_(url=route.request.url.replace(root, hermes.url)))
        page.goto(f"{root}/")
        chat = Chat(page)
        chat.configure(Most_tokens="1", Temperature="")
        chat.ask("Hi")
        assert "temperature" not in chat.requests[0]
        expect(chat.answers).to_contain_text("1 token")


def test_a_browser_checks_both_pages_files_before_it_uses_them(hermes):
    for path in ("/", "/static/shared/server.js", "/diagnostics", "/diagnostics/static/page.js"):
        assert hermes.get(path).headers["Cache-Control"] == "no-cache"


def test_the_libraries_are_the_recorded_versions():
    versions = json.loads((PAGES / "vendor/package.json").read_text())["dependencies"]
    builds = {
        "@highlightjs/cdn-assets": "highlight.min.js",
        "dompurify": "purify.es.mjs",
        "markdown-it": "markdown-it.esm.min.mjs",
    }
    for package, version in versions.items():
        assert version in (PAGES / "static/vendor" / builds[package]).read_text()[:200]


def test_the_wheel_takes_every_file_of_the_page():
    package_data = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]
    packed = {path for pattern in package_data["latentserve.service.api.pages"] for path in PAGES.glob(pattern)}
    assert packed >= {PAGES / "chat.html", *(PAGES / "static").rglob("*")}
