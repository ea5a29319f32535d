"""HTTP as clients other than Python's speak it."""

import gzip
import json
import re
import socket
from http.client import HTTPResponse
from urllib.parse import urlsplit

import httpx
import pytest

from latentserve.service.api.options import ServerOptions
from tests.end_to_end.held import raw_request
from tests.end_to_end.servers import GREETING, refusal, wait_until

CHAT = json.dumps({"messages": GREETING, "max_tokens": 3, "stream": True})
JAVAS_OFFER = "Connection: Upgrade, HTTP2-Settings\r\nHTTP2-Settings: AAEAAEAAAAIAAAAB\r\nUpgrade: h2c\r\n"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}


@pytest.fixture
def exchange(server):
    """Sends a request as it is written. All go over one connection."""
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as connection:

        def send(line, headers="", body=""):
            common_headers = f"Host: x\r\nAuthorization: Bearer secret\r\nContent-Length: {len(body)}\r\n"
            connection.sendall(f"{line} HTTP/1.1\r\n{common_headers}{headers}\r\n{body}".encode())
            response = HTTPResponse(connection, method=line.split()[0])
            response.begin()
            return response.status, response.read().decode()

        yield send


def test_a_request_that_offers_an_upgrade_is_served_quietly(server, exchange):
    for _ in range(2):
        status, events = exchange("POST /v1/chat/completions", JAVAS_OFFER, CHAT)
        assert status == 200 and events.endswith("data: [DONE]\n\n")
    assert not re.search("upgrade|WebSocket", server.log.read_text())


def test_head_and_an_absolute_target(exchange):
    assert [exchange(f"HEAD {path}") for path in ("/health", "/v1/models", "/metrics")] == [(200, "")] * 3
    assert exchange("GET http://x/v1/models") == exchange("GET /v1/models")


def test_what_is_not_handled_is_named(server, exchange):
    zipped = server.post("/generate", content=gzip.compress(b"{}"), headers={"Content-Encoding": "gzip"})
    assert "Content-Encoding 'gzip'" in refusal(zipped, 415)["message"]
    for method in ("OPTIONS", "PUT"):
        response = server.request(method, "/generate")
        assert method in refusal(response, 405)["message"] and response.headers["Allow"] == "POST"
    status, body = exchange("POST /generate", "Transfer-Encoding: gzip\r\n")
    assert status == 501 and "Transfer-Encoding" in json.loads(body)["error"]["message"]


def test_a_page_on_an_allowed_origin_needs_no_key_to_ask_and_can_read_errors(server):
    with httpx.Client(base_url=server.url, headers={"Origin": "https://app.example"}, trust_env=False) as page:
        asked = page.options("/v1/chat/completions", headers=PREFLIGHT)
        refused = page.post("/v1/chat/completions", content=CHAT)
        served = page.post("/v1/chat/completions", content=CHAT, headers={"Authorization": "Bearer secret"})
    assert [response.status_code for response in (asked, refused, served)] == [200, 401, 200]
    assert {response.headers["Access-Control-Allow-Origin"] for response in (asked, refused, served)} == {
        "https://app.example"
    }
    assert asked.headers["Access-Control-Allow-Headers"] == "authorization,x-stainless-os"


def test_another_origin_is_told_of_the_flag(server):
    origin = {"Origin": "https://other.example"}
    assert "--allowed-origins" in refusal(server.options("/generate", headers=PREFLIGHT | origin), 403)["message"]
    assert "Access-Control-Allow-Origin" not in server.get("/v1/models", headers=origin).headers


def test_the_docs_page_has_its_own_files_under_the_prefix(start):
    client = start(root_path="/llm/", api_key=["secret"]).ready().client
    links = re.findall(r"""(?:href=|src=|url: )["']([^"']+)""", client.get("/docs").text)
    assert len(links) == 4 and all(link.startswith("/llm/") for link in links)
    assert {client.get(link.removeprefix("/llm")).status_code for link in links} == {200}
    assert client.get("/openapi.json").json()["servers"] == [{"url": "/llm"}]
    assert [client.get(path).status_code for path in ("/health", "/v1/models")] == [200, 401]


@pytest.mark.parametrize(
    "options", [{"allowed_origins": "app.example"}, {"allowed_origins": "https://a.example/page"}, {"root_path": "'"}]
)
def test_a_setting_that_could_never_match_is_refused(options):
    with pytest.raises(ValueError, match="--" + next(iter(options)).replace("_", "-")):
        ServerOptions(**options)


def test_a_long_answer_comes_in_chunks_and_equals_the_stream(server):
    body = {"prompt": list(range(5, 305)), "n": 3, "echo": True, "logprobs": 5, "max_tokens": 0, "seed": 1}
    response = server.post("/v1/completions", json=body)
    streamed = sorted((event["choices"][0] for event in server.events("/v1/completions", **body)), key=str)
    assert response.headers["Transfer-Encoding"] == "chunked"
    assert response.json()["choices"] == streamed


def test_the_docs_and_the_page_link_to_each_other(server):
    assert "(diagnostics)" in server.get("/openapi.json").json()["info"]["description"]
    assert '<a href="docs"' in server.get("/diagnostics").text


def test_an_idle_connection_outlasts_the_pools_of_common_proxies(start):
    """Go's closes after 90 s, and Google's load balancers after 600."""
    assert start().ready().server.config.timeout_keep_alive > 600


def logged(caplog, client_id):
    (line,) = wait_until(lambda: [message for message in caplog.messages if client_id in message])
    return dict(re.findall(r'(\w+)=("(?:\\.|[^"])*"|\S+)', line))


def test_the_log_has_the_wait_a_refusals_reason_and_the_clients_own_id(start, caplog):
    caplog.set_level("INFO", "latentserve")
    held = start().ready()
    connection = held.stack.enter_context(socket.create_connection(held.address))
    connection.sendall(raw_request({"prompt": [5]}).replace(b"Host:", b"X-Request-Id: impatient\r\nHost:"))
    wait_until(held.open_count)
    connection.close()
    left = logged(caplog, "impatient")
    assert left["status"] == "499" and float(left["queued_seconds"]) >= 0 and "first_token_seconds" not in left

    held.go.set()
    held.client.post("/generate", json={"prompt": [5], "max_tokens": 1}, headers={"X-Request-Id": 'a" status=500'})
    served = logged(caplog, "status=500")
    assert (served["status"], served["client_id"]) == ("200", '"a\\" status=500"') and "first_token_seconds" in served
    held.client.post("/generate", json={"prompt": "private " * 999}, headers={"X-Request-Id": "wordy"})
    assert logged(caplog, "wordy")["reason"] == "context_length_exceeded" and "private" not in caplog.text
