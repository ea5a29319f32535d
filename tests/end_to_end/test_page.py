"""The diagnostics page, in a real browser."""

import itertools
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from latentserve.kernels.ops import KERNELS
from latentserve.service.diagnostics import timing
from latentserve.service.diagnostics.timing import Ceilings
from tests.conftest import shared_backend
from tests.end_to_end.pages import PHONE, View, chromium, new_page, sign_in, use_key
from tests.end_to_end.servers import wait_until

MARKUP = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'>"
BENCHMARK = "**/diagnostics/benchmark"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    # Without the page's policy, so that it is the page's own code that keeps text as text.
    with new_page(browser, server.url, bypass_csp=True) as page:
        sign_in(page, server.url)
        yield page


def test_every_view_from_the_keyboard(page, server):
    view = View(page, "Generate")
    view.fill(Most_tokens="20", Prompt=MARKUP)
    page.keyboard.press("Control+Enter")
    expected = server.answer(messages=[{"role": "user", "content": MARKUP}], max_tokens=20)
    expect(view.result).to_contain_text(f"({expected['finish_reason']})")
    assert page.locator("#answer").text_content() == expected["text"]

    view = View(page, "Mask")
    view.choose("Mask", "causal")
    view.fill(Queries="128", Keys="139")
    page.keyboard.press("Enter")
    expect(view.figures).to_have_text(["364", "556", "35%", "1,112 bytes"])
    view.run("Count", Keys="<img src=x onerror=window.ran=1>")
    expect(view.alert).to_contain_text("<img src=x onerror=window.ran=1>")

    view = View(page, "Attention")
    view.fill(Prompt=MARKUP)
    page.keyboard.press("Control+Enter")
    expect(view.result.locator(".rows")).to_have_text(MARKUP.replace(" ", "·"))
    view.wait()
    view.result.get_by_role("application").press("ArrowRight")
    expect(page.locator("#weight")).to_contain_text('Query 0 "<" gives 0.0000 to key 1')
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#weight")).to_have_text('Query 0 "<" gives 1.0000 to key 0 "<".')
    expect(page.locator("#weight")).to_be_in_viewport(ratio=1)

    view = View(page, "Kernels")
    view.choose("Kernel", "norm")
    view.run("Check")
    expect(view.result).to_contain_text("All 2 cases agree with float64")
    view.section.get_by_label("Queries").press("Enter")
    expect(view.result.locator(".bar")).to_have_count(2)

    view = View(page, "Trace")
    view.fill(Prompt=MARKUP)
    page.keyboard.press("Control+Enter")
    expect(view.figures).to_have_text([re.compile("ms"), "21", "none"])


def test_behind_a_path_prefix_and_under_its_own_policy(browser, server):
    root = f"{server.url}/prefix"
    complaints = []
    with new_page(browser, root) as page:
        page.on("console", lambda message: complaints.append(message.text))
        page.route(f"{root}/**", lambda route: route.continue_(url=route.request.url.replace(root, server.url)))
        sign_in(page, root)
        expect(page.locator("#load dd")).to_have_text(["0", "0", "0%", "0"])
        for name, button in (("Generate", "Generate"), ("Mask", "Count"), ("Attention", "Show"), ("Trace", "Trace")):
            view = View(page, name)
            view.run(button)
            expect(view.result.locator(".card").first).to_be_visible()
    assert [complaint for complaint in complaints if "401" not in complaint] == []


def test_requests_from_elsewhere_show_as_load(page, server):
    seen = threading.Event()
    body = {"model": "tiny", "prompt": [5], "n": 100, "temperature": 1, "max_tokens": 100, "ignore_eos": True}

    def keep_busy():
        for _ in range(100):
            if not seen.is_set():
                server.answer("/v1/completions", **body)

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_busy) for _ in range(2)]
        try:
            expect(page.locator("#load dd")).to_have_text([re.compile("^<?[1-9]")] * 4)
        finally:
            seen.set()
    assert [client.exception() for client in clients] == [None, None]
    expect(page.locator("#load dt")).to_have_text(["Running", "Waiting", "Cache in use", "Tokens a second"])
    expect(page.locator("#load dd")).to_have_text(["0", "0", "0%", "0"])


def test_the_key_box_stays_until_a_key_is_accepted(browser, server):
    with new_page(browser, server.url) as page:
        page.goto(f"{server.url}/diagnostics")
        view = View(page, "Generate")
        view.run("Generate")
        expect(view.alert).to_have_text("This needs the server's API key. Enter it above.")
        for key, advice in (("wrong", ""), ("“secret”", " Try it without the quotes."), ("密钥", "")):
            use_key(page, key)
            expect(page.locator("#key").get_by_role("alert")).to_have_text(f"That key was not accepted.{advice}")
            expect(page.get_by_label("API key")).to_be_focused()
        use_key(page, " Bearer secret\N{ZERO WIDTH SPACE} ")
        expect(page.get_by_label("API key")).to_be_hidden()
        expect(page.get_by_role("alert")).to_have_count(0)


def test_a_failure_dims_the_result_and_stays_in_its_view(page):
    view = View(page, "Kernels")
    view.choose("Kernel", "norm")
    view.run("Check")
    view.expect_dimmed(False)
    for answer, message in (
        (lambda route: route.abort(), "The server cannot be reached."),
        (lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"), "The server cannot be reached."),
        (lambda route: route.fulfill(status=403), "The server, or a proxy before it, answered with status 403."),
        (lambda route: route.fulfill(body='{"pass'), "The connection to the server broke before the answer was"),
    ):
        page.route("**/diagnostics/check", answer, times=1)
        view.run("Check")
        expect(view.alert).to_contain_text(message)
        view.expect_dimmed()

    View(page, "Trace").run("Trace")
    expect(page.get_by_role("alert")).to_have_count(0)
    view = View(page, "Kernels")
    expect(view.alert).to_be_visible()
    view.run("Check")
    expect(view.alert).to_be_hidden()
    view.expect_dimmed(False)


def test_a_stream_that_is_cut_short_says_so(page):
    event = 'data: {"text": "Half", "token_ids": [5], "logprobs": [-1]}\n\n'
    page.route("**/generate", lambda route: route.fulfill(body=event))
    view = View(page, "Generate")
    view.run("Generate")
    expect(view.alert).to_have_text("The connection to the server broke before the answer was finished.")
    expect(page.locator("#answer")).to_have_text("Half")
    view.expect_dimmed()


def test_guessed_tokens_are_underlined(page):
    events = ({"text": text, "token_ids": [1], "logprobs": [0], "guessed": text == "b"} for text in "abc")
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    page.route("**/generate", lambda route: route.fulfill(body=body, content_type="text/event-stream"))
    View(page, "Generate").run("Generate")
    expect(page.locator("#answer .guessed")).to_have_text(["b"])
    expect(page.locator("#answer .guessed")).to_have_css("text-decoration-line", "underline")


def sent(page, view, route, button, **by_label):
    """The body of the last request that filling the fields and pressing the button makes."""
    requests = []

    def note(request):
        requests.append(request)

    view.wait()
    page.on("request", note)
    view.run(button, **by_label)
    page.remove_listener("request", note)
    assert view.alert.text_content() == "", by_label
    return [request for request in requests if request.url.endswith(route)][-1].post_data_json


def test_fields_are_read_as_meant(page):
    view = View(page, "Mask")
    for keys in ("2,048", " 2 048 ", "2_048", "2\N{NARROW NO-BREAK SPACE}048", "2048.0", "\uff12\uff10\uff14\uff18"):
        assert sent(page, view, "/mask", "Count", Keys=keys)["kv_lens"] == [2048]
    for starts in ("0,200,1000", "[0, 200, 1000]", "0; 200; 1,000,", "“0 200 1000”"):
        assert sent(page, view, "/mask", "Count", Starts=starts)["mask"]["starts"] == [0, 200, 1000]
    view.choose("Mask", "bidirectional")
    for spans in ("1-120,300-1000", "1 \N{EN DASH} 120; 300 to 1,000", "[[1,120],[300,1000]]", "[1, 120) 300..1000"):
        assert sent(page, view, "/mask", "Count", Spans=spans)["mask"]["spans"] == [[1, 120], [300, 1000]]
    view.choose("Mask", "dense")
    view.fill(Queries="2", Keys="2")
    for rows in ("10\n11\n", "1,0;1,1", "[[true,\nfalse],\n[True, True]]", "tensor([[1., 0.],\n [1., 1.]], dtype=x)"):
        assert sent(page, view, "/mask", "Count", Visible=rows)["mask"]["visible"] == [[1, 0], [1, 1]]

    body = sent(page, View(page, "Generate"), "/generate", "Generate", Most_tokens=" 3", Temperature="0,7")
    assert (body["max_tokens"], body["temperature"]) == (3, 0.7)

    page.route(BENCHMARK, lambda route: route.fulfill(json=timings("norm", 0.5)))
    view = View(page, "Kernels")
    view.choose("Kernel", "norm")
    for keys, meant in (("2,048", [2048]), ("2,048, 1,024", [2048, 1024]), ("512,512", [512, 512]), (" ", None)):
        assert sent(page, view, "/benchmark", "Time", Keys=keys).get("kv_lens") == meant
    body = sent(page, view, "/benchmark", "Time", Queries="16")
    assert (body["q_lens"], body["kv_lens"]) == ([16], [1024])


NO_SPAN = "which is not a begin and an end from 0 up, such as 0-120."
MASK_MISTAKES = [
    ("bidirectional", "Spans", "-5-10", f'Spans has "-5-10", {NO_SPAN}'),
    ("bidirectional", "Spans", "0-120, 300", f'Spans has "300", {NO_SPAN}'),
    ("bidirectional", "Spans", "0-120, 300, -400", f'Spans has "300", {NO_SPAN}'),
    ("bidirectional", "Spans", "0-9, 9-900", "Spans (entry 2) is [9, 900], but needs 0 <= begin < end <= 512 tokens."),
    ("documents", "Starts", "0, -5", 'Starts has "-5", which is not a whole number from 0 up.'),
    ("documents", "Starts", "9, 5", "Starts (entry 2) is 5, but starts must rise, from 0 to at most 511."),
    ("window", "Size", "0", "Size is 0, and needs an integer of at least 1."),
    ("causal", "Queries", "513", "Queries is 513, but must be from 1 to Keys, which is 512."),
    ("causal", "Keys", "2.048", 'Keys has "2.048", which is not a whole number from 0 up.'),
    ("causal", "Keys", "9999999999", 'Keys has "9999999999", which is too large.'),
    ("causal", "Keys", "", "Keys is empty."),
    ("causal", "Key tile", "300", "Key tile: Input should be less than or equal to 256."),
    ("rows", "End", "8 8", "End needs an entry for each key. It has 2, and Keys is 8."),
    ("rows", "End", "8 8 1 5 5 8 8 8", "End (entry 3) is 1, before Start (entry 3), which is 2."),
    ("dense", "Visible", "10\n11", "Visible needs a row for each key. It has 2, and Keys is 8."),
    ("dense", "Visible", "1\n" * 8, "Visible needs an entry in row 1 for each key. It has 1, and Keys is 8."),
    ("dense", "Visible", "1 0.5", 'Visible has "0.5", and takes only 0 and 1.'),
]
OTHER_MISTAKES = [
    ("Kernels", "Time", "Keys", "1,200", 'Keys has "1,200", which could be one number or two. Write "1200" or "1, 2'),
    ("Kernels", "Time", "Keys", "2 048", 'Keys has "048", which looks like part of a number.'),
    ("Kernels", "Time", "Queries", "5000", "Queries asks for 5,000 queries, and the limit is 4,096."),
    ("Generate", "Generate", "Temperature", "warm", 'Temperature has "warm", which is not a number.'),
    ("Generate", "Generate", "Temperature", "-1", "Temperature: Input should be greater than or equal to 0."),
    ("Generate", "Generate", "Prompt", "x" * 1100, "The prompt has 11"),
    ("Attention", "Show", "Head", "3", "Head has 3, and the model has 0 to 2."),
    ("Trace", "Trace", "Prompt", "", "Prompt is empty."),
]


def expect_refusal(view, button, label, text, message):
    field = view.field(label)
    before = field.input_value()
    view.run(button, **{label: text})
    assert view.alert.text_content()[: len(message)] == message
    expect(field).to_have_attribute("aria-invalid", "true")
    field.fill(before)


def test_a_mistake_is_named_by_its_fields_label(page):
    view = View(page, "Mask")
    for mask, *mistake in MASK_MISTAKES:
        view.choose("Mask", mask)
        expect_refusal(view, "Count", *mistake)
    for name, *mistake in OTHER_MISTAKES:
        expect_refusal(View(page, name), *mistake)


def test_all_six_masks_are_drawn(page):
    view = View(page, "Mask")
    loaded = {"causal": 4352, "bidirectional": 4664, "documents": 1984, "window": 2592, "rows": 18, "dense": 16}
    expect(view.section.get_by_role("option")).to_have_count(6)
    for mask, columns in loaded.items():
        view.choose("Mask", mask)
        expect(view.figures.first).to_have_text(f"{columns:,}")
    expect(view.result).to_contain_text("a bias on the scores hides the rest")
    view.run("Count", Visible="\n".join(["11000000"] * 2 + ["00000000"] * 4 + ["11000011"] * 2))
    expect(view.result.locator(".legend").first).to_contain_text("2 visited, but hidden by the bias")
    expect(view.result.locator(".tiles path").last).to_have_attribute("d", re.compile(r"^M0 2h[^M]*M0 4h[^M]*$"))


def test_the_calls_are_current_when_the_kernels_are_opened(page, server):
    View(page, "Generate").run("Generate", Most_tokens="3")
    calls = {kernel["name"]: kernel["calls"] for kernel in server.get("/diagnostics/kernels").json()["kernels"]}
    View(page, "Kernels")
    expect(page.locator("#inventory tr", has_text="embed").locator(".number")).to_have_text(f"{calls['embed']:,}")


def test_tokens_within_a_character_are_labelled_by_it(page):
    view = View(page, "Attention")
    view.run("Show", Prompt="你好!")
    expect(view.result.locator(".rows span")).to_have_text(["你…", "…你…", "…你", "好…", "…好…", "…好", "!"])


def test_a_refused_size_dims_the_timings(page):
    view = View(page, "Kernels")
    view.choose("Kernel", "norm")
    view.run("Time")
    view.run("Time", Queries="5000")
    expect(view.alert).to_contain_text("the limit is 4,096")
    expect(view.result.locator(".bar")).to_have_count(2)
    view.expect_dimmed()


def timings(kernel, share, noise=0.0, groups=1):
    """A report on one case, as a real machine cannot be made quiet or noisy."""
    rates = {"gb_per_s": 10, "gflop_per_s": 100}
    result = rates | {"kernel": kernel, "case": "plain", "seconds": 0.001, "ceiling_share": share, "torch_ratio": 1}
    result |= {"ceiling": "memory", "ceiling_rate": 10 / share}
    setting = {"backend": "cpu", "shape": [3, 24, 10, 12, 14], "groups": groups, "q_lens": [1], "kv_lens": [9]}
    return setting | {"ceilings": rates | {"noise": noise}, "results": [result]}


def test_timings_come_kernel_by_kernel_with_the_furthest_first(page):
    shares = [0.6, 0.2, 0.9]
    given = []

    def answer(route):
        given.append(route.request.post_data_json.get("ceilings"))
        if shares:  # the fourth kernel never ends
            route.fulfill(json=timings(*route.request.post_data_json["kernels"], shares.pop(0), noise=len(given) / 100))

    page.route(BENCHMARK, answer)
    view = View(page, "Kernels")
    view.press("Time")
    expect(view.section).to_contain_text(f"Timing {KERNELS[3]}, 4 of")
    expect(view.section.get_by_role("progressbar")).to_have_attribute("value", "3")
    view.press("Stop")
    expect(view.result.locator(".warning")).to_have_text([re.compile(r"Stopped after 3 of \d+ kernels")])
    expect(view.column(1)).to_have_text(["20%", "60%", "90%"])
    expect(view.column(7)).to_have_text(["50.0 GB/s", "16.7 GB/s", "11.1 GB/s"])
    expect(view.figures.first).to_have_text(f"{KERNELS[1]} (plain)")
    expect(view.result).not_to_contain_text("groups")
    assert [ceilings and ceilings["noise"] for ceilings in given[:3]] == [None, 0.01, 0.01]
    expect(view.alert).to_be_hidden()


def test_a_noisy_run_is_flagged(page):
    view = View(page, "Kernels")
    view.choose("Kernel", "norm")
    for report, sign, share in (
        (timings("norm", 0.5, noise=0.8), "varied by up to 80%", "50%"),
        (timings("norm", 1.3, groups=3), "1 of 1 cases beat the ceiling", "unsure"),
    ):
        page.route(BENCHMARK, lambda route, _, report=report: route.fulfill(json=report), times=1)
        view.run("Time")
        expect(view.result.locator(".warning")).to_have_text(re.compile(f"This run was noisy.*{sign}"))
        expect(view.column(1)).to_have_text(share)
    expect(view.result).to_contain_text("[3, 24, 10, 12, 14] · 3 groups")


def test_the_ceilings_report_how_much_a_bare_loop_varied(monkeypatch):
    # A reading of the clock at each end of a round: two rounds to warm up, then rounds of 1, 1.5 and 2 s.
    steps = itertools.cycle([0, 1, 0, 1, 0, 1, 0, 1.5, 0, 2])
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=itertools.accumulate(steps).__next__))
    assert Ceilings.measure(shared_backend("cpu")).noise == 0.5


def test_a_share_is_of_the_ceilings_that_were_given(server):
    ceilings = {"gb_per_s": 4.0, "gflop_per_s": 1e9, "noise": 0.0, "gb_per_s_by_size": [4.0] * 10}
    report = server.answer("/diagnostics/benchmark", kernels=["norm"], ceilings=ceilings)
    assert report["ceilings"] == ceilings
    assert [result["ceiling_share"] / result["gb_per_s"] for result in report["results"]] == pytest.approx([0.25, 0.25])
    assert [(result["ceiling"], result["ceiling_rate"]) for result in report["results"]] == [
        ("memory", pytest.approx(4))
    ] * 2
    report = server.answer(
        "/diagnostics/benchmark", kernels=["project_k_thd"], ceilings=ceilings | {"gflop_per_s": 1e-3}
    )
    for result in report["results"]:
        assert (result["ceiling"], result["ceiling_rate"]) == ("arithmetic", pytest.approx(1e-3))
        assert result["ceiling_share"] == pytest.approx(1000 * result["gflop_per_s"])


def test_stop_ends_the_timing_on_the_server(page, server):
    view = View(page, "Kernels")
    hang_ups = r'responses_total{status="499"} (\S+)'
    before = re.findall(hang_ups, server.get("/metrics").text)
    view.choose("Kernel", "attend")
    view.press("Time")
    wait_until(lambda: server.metric("diagnostics_running"))
    view.press("Stop")
    expect(view.result).to_have_text("Stopped after 0 of 1 kernels.")
    wait_until(lambda: re.findall(hang_ups, server.get("/metrics").text) != before)
    assert server.metric("diagnostics_running") == 0


@pytest.mark.parametrize("device", [{}, PHONE], ids=["mouse", "phone"])
def test_a_weight_shows_beside_the_pointer_with_its_labels_in_view(browser, server, device):
    with new_page(browser, server.url, **device) as page:
        sign_in(page, server.url)
        view = View(page, "Attention")
        view.run("Show", Prompt="0123456789" * 15)
        pane = view.result.locator(".scroll")
        readout = page.locator("#weight")
        pane.evaluate("pane => { pane.scrollTo(700, 1400); pane.scrollIntoView() }")
        frame = pane.bounding_box()
        corner = view.result.get_by_role("application").bounding_box()
        for across, down in ((0.2, 0.1), (0.9, 0.9)):
            key = int((frame["x"] + across * frame["width"] - corner["x"]) / 14)
            query = int((frame["y"] + down * frame["height"] - corner["y"]) / 14)
            x = corner["x"] + 14 * key + 7
            y = corner["y"] + 14 * query + 7
            (page.touchscreen.tap if device else page.mouse.move)(x, y)
            expect(readout).to_have_text(re.compile(rf'Query {query} "{query % 10}" gives 0\.\d+\sto key {key} '))
            expect(readout).to_be_visible()
            box = readout.bounding_box()
            assert box["x"] <= x <= box["x"] + box["width"]
            assert 0 < max(box["y"] - y, y - box["y"] - box["height"]) < 30
            for part in (readout, view.result.locator(".rows .current"), view.result.locator(".columns .current")):
                expect(part).to_be_in_viewport(ratio=0.99)
        assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]


def test_column_labels_are_upright_and_blank_characters_show(page):
    view = View(page, "Attention")
    view.run("Show", Prompt="a\t\N{NO-BREAK SPACE}今")
    expect(view.result.locator(".columns span")).to_have_text(["a", "→", "U+00A0…", "…U+00A0", "今…", "…今…", "…今"])
    for name, value in {"writing-mode": "horizontal-tb", "rotate": "none", "transform": "none"}.items():
        expect(view.result.locator(".columns span").last).to_have_css(name, value)


def test_the_dense_examples_legend_counts_what_is_drawn(page):
    view = View(page, "Mask")
    view.choose("Mask", "dense")
    counts = {"skipped": 8, "partial": 5, "full": 2, "visited, but hidden by the bias": 1}
    expect(view.result.locator(".legend").first.locator("span")).to_have_text([f"{n} {k}" for k, n in counts.items()])
    drawn = [path.get_attribute("d").count("M") for path in view.result.locator(".tiles path").all()]
    assert drawn == list(counts.values())


def test_the_interpreter_is_timed_at_the_grey_sizes_against_the_given_ceilings(page, server):
    view = View(page, "Kernels")
    expect(view.field("Keys")).to_have_attribute("placeholder", "1024")
    view.choose("Backend", "triton")
    grey = [view.field(label).get_attribute("placeholder") for label in ("Queries", "Keys")]
    ceilings = {"gb_per_s": 4.0, "gflop_per_s": 1e9, "noise": 0.0, "gb_per_s_by_size": [4.0] * 10}
    report = server.answer("/diagnostics/benchmark", backend="triton", kernels=["scale"], ceilings=ceilings)
    assert grey == [", ".join(map(str, report[name])) for name in ("q_lens", "kv_lens")]
    assert report["ceilings"] == ceilings


def test_an_attention_call_is_counted_once(start):
    server = start().running()

    def calls():
        kernels = server.get("/diagnostics/kernels").json()["kernels"]
        return sum(kernel["calls"] for kernel in kernels if kernel["name"].startswith("attend"))

    before = calls()
    server.answer(prompt=[5, 6, 7], max_tokens=1)
    assert calls() - before == 2  # one step, through two layers


def test_the_header_names_the_model_and_its_quantisation(browser, start):
    server = start(engine={"quantization": "int8", "kv_cache_dtype": "int8"}).running()
    with new_page(browser, server.url) as page:
        page.goto(f"{server.url}/diagnostics")
        expect(page.locator("#machine")).to_contain_text("tiny · 2 layers · int8 weights · int8 cache")


def test_a_check_has_no_verdict_until_its_end(page, server):
    report = server.answer("/diagnostics/check", kernels=["norm"])
    page.route("**/diagnostics/check", lambda route: None)  # the second kernel never ends
    page.route("**/diagnostics/check", lambda route: route.fulfill(json=report), times=1)
    view = View(page, "Kernels")
    view.press("Check")
    expect(view.result.locator("h3")).to_have_text("2 cases checked so far")
    view.press("Stop")
    expect(view.result).to_contain_text("Stopped after 1 of")
    expect(view.result).not_to_contain_text("agree")


def test_a_stopped_answer_is_marked(browser, start):
    held = start().ready()
    step = held.engine.step
    steps = threading.Semaphore(3)
    held.engine.step = lambda: steps.acquire() and step()
    held.go.set()
    try:
        with new_page(browser, held.client.url) as page:
            page.goto(f"{held.client.url}/diagnostics")
            view = View(page, "Generate")
            view.press("Generate")
            expect(page.locator("#answer")).to_be_visible()
            view.press("Stop")
            expect(view.result.locator(".warning")).to_have_text("Stopped before the answer was finished.")
    finally:
        steps.release(1000)


def test_a_trailing_slash_leads_to_the_page_without_a_key(browser, server):
    with new_page(browser, server.url) as page:
        for path in ("/docs", "/diagnostics"):
            assert page.goto(f"{server.url}{path}/").status == 200
            assert page.url == server.url + path
