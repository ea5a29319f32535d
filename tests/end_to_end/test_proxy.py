"""The shipped HAProxy config, in front of two real replicas."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest

from tests.end_to_end.proxy import proxying
from tests.end_to_end.repository import COMPOSE, SHUTDOWN_DELAY
from tests.end_to_end.servers import cached_tokens, serving, wait_until

BELIEVED = COMPOSE["services"]["replica"]["environment"]["LATENTSERVE_FORWARDED_ALLOW_IPS"]
CLIENTS = 4


@pytest.fixture
def cluster(checkpoint, tmp_path):
    flags = ("--dtype", "float32", "--shutdown-delay", SHUTDOWN_DELAY, "--forwarded-allow-ips", BELIEVED)
    with ExitStack() as stack:
        replicas = [stack.enter_context(serving(checkpoint("dense"), tmp_path / name, *flags)) for name in "ab"]
        proxy = stack.enter_context(proxying(tmp_path / "proxy", *replicas))
        yield proxy, *replicas


class Load:
    """Clients that keep asking, with a body of 100 KiB each third time, and compare with the direct answers."""

    def __init__(self, proxy, direct):
        bodies = [{"prompt": [5 + i] * 30, "max_tokens": 30, "logprobs": True} for i in range(24)]
        self.expected = [direct.answer(**body)["logprobs"] for body in bodies]
        self.bodies = [json.dumps(body) + " " * (0 if i % 3 else 100 << 10) for i, body in enumerate(bodies)]
        self.proxy = proxy
        self.outcomes = []
        self.stopping = threading.Event()
        self.pool = ThreadPoolExecutor(CLIENTS)

    def __enter__(self):
        self.clients = [self.pool.submit(self.ask, 6 * client) for client in range(CLIENTS)]
        self.wait_for_more(24)
        return self

    def __exit__(self, *_):
        self.stopping.set()
        for client in self.clients:
            client.result()

    def ask(self, index):
        while not self.stopping.is_set():
            index = (index + 1) % len(self.bodies)
            right = False
            with suppress(httpx.TransportError):
                response = self.proxy.post("/generate", content=self.bodies[index])
                right = response.status_code == 200 and response.json()["logprobs"] == self.expected[index]
            self.outcomes.append(right)

    def wait_for_more(self, count):
        wanted = len(self.outcomes) + count
        wait_until(lambda: len(self.outcomes) >= wanted)


def test_conversations_return_to_their_cache_and_sigterm_loses_no_request(cluster):
    proxy, first, second = cluster
    system = {"role": "system", "content": "Every conversation starts with the same words. " * 5}
    for number in range(16):
        messages = [system, {"role": "user", "content": f"{number} is my number, and what is yours? " * 3}]
        opening = proxy.answer(messages=messages, max_tokens=5)
        messages += [{"role": "assistant", "content": opening["text"]}, {"role": "user", "content": "And then?"}]
        reply = proxy.events(messages=messages, max_tokens=5)[-1]
        assert reply["usage"]["cached_tokens"] >= opening["usage"]["prompt_tokens"] // 16 * 16
    assert first.metric("request_success_total") and second.metric("request_success_total")

    with proxy.from_address("127.0.0.2") as other:
        assert [
            cached_tokens(proxy),
            cached_tokens(other, **{"X-Forwarded-For": "127.0.0.1"}),
            cached_tokens(proxy),
        ] == [0, 0, 48]

    replicas = set()
    for number in range(12):
        opening = proxy.answer("/v1/responses", input=f"{number} is my number.", max_output_tokens=3)
        referring = [
            {"role": "user", "content": "Other words."},
            {"type": "item_reference", "id": opening["output"][0]["id"]},
        ]
        proxy.answer("/v1/responses", input="And then?", previous_response_id=opening["id"], max_output_tokens=1)
        proxy.answer("/v1/responses", input=referring, max_output_tokens=1)
        late = json.dumps(
            {"input": "And?", "max_output_tokens": 1, "unread": "x" * 70_000, "previous_response_id": "ID"}
        )
        for id, status in (opening["id"], 200), (opening["id"][:13] + "0" * 24, 404):
            assert (
                proxy.post("/v1/responses", content=late.replace("ID", id), follow_redirects=True).status_code == status
            )
        path = f"/v1/responses/{opening['id']}"
        assert [proxy.request(method, path).status_code for method in ("GET", "DELETE", "GET")] == [200, 200, 404]
        replicas.add(opening["id"][:13])
    assert len(replicas) == 2

    plain = "/metrics", "/diagnostics", "/diagnostics/kernels", "/update_weights_from_disk"
    plain += "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
    for path in (*plain, "/%6detrics", "//metrics", "/%64iagnostics/%zz"):
        assert proxy.get(proxy.url + path).status_code in (400, 403)

    with Load(proxy, second) as load:
        first.process.terminate()
        assert first.process.wait(60) == 0
        load.wait_for_more(48)
    assert all(load.outcomes)


def test_after_sigkill_only_requests_in_flight_can_fail(cluster):
    proxy, first, second = cluster
    with Load(proxy, second) as load:
        first.process.kill()
        load.wait_for_more(200)
    assert load.outcomes.count(False) <= CLIENTS
    assert all(load.outcomes[-100:])
