"""Who may use the server, and what one client can learn of another."""

import httpx
import pytest

from tests.end_to_end.servers import GREETING, Client, cached_tokens, refusal, serving

BODY = '{"prompt": [5], "max_tokens": 1}'
END = 2


def from_page(client, origin, route="/generate", **headers):
    """As any page can send it, with no preflight."""
    return client.post(route, content=BODY, headers={"Content-Type": "text/plain", "Origin": origin} | headers)


def test_a_strange_page_is_refused_before_any_work(start):
    held = start(allowed_origins="https://app.example", engine={"enable_weight_updates": True})
    client = held.running()
    for origin in ("https://elsewhere.example", "null", "http://127.0.0.1:1", "http://["):
        for route in ("/generate", "/update_weights_from_disk", "/diagnostics/check"):
            assert "--allowed-origins" in refusal(from_page(client, origin, route), 403)["message"]
    assert held.steps == 0
    assert from_page(client, "https://app.example").status_code == 200
    assert client.post("/generate", content=BODY).status_code == 200


def test_our_own_page_needs_the_key_only_under_a_name_that_could_be_rebound(start, server):
    client = start().running()
    hosts = ("localhost:8000", "10.1.2.3", "[::1]:8000", "rebound.example:8000")
    assert [from_page(client, f"http://{host}", Host=host).status_code for host in hosts] == [200, 200, 200, 403]
    assert from_page(server, "http://rebound.example", Host="rebound.example").status_code == 200


def test_each_key_has_pages_of_its_own(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("LATENTSERVE_API_KEYS", "first, second")
    with serving(checkpoint("dense"), tmp_path / "log", "--dtype", "float32") as client:
        assert [cached_tokens(client, Authorization=f"Bearer {key}") for key in ("first", "second", "first")] == [
            0,
            0,
            48,
        ]
        assert cached_tokens(client, **{"X-Api-Key": "second"}) == 48
        refusal(client.post("/generate", content=BODY, headers={"Authorization": "Bearer first, second"}), 401)


def test_with_no_key_each_address_has_pages_of_its_own_and_cannot_claim_anothers(start):
    near = start().running()
    with Client(near.url, transport=httpx.HTTPTransport(local_address="127.0.0.2")) as far:
        assert [cached_tokens(far), cached_tokens(near, **{"X-Forwarded-For": "127.0.0.2"}), cached_tokens(far)] == [
            0,
            0,
            48,
        ]


@pytest.mark.parametrize(("believed", "expected"), [("127.0.0.0/8", [0, 0, 48]), ("10.0.0.1", [0, 48, 48])])
def test_only_a_named_proxy_tells_clients_apart(start, believed, expected):
    proxy = start(forwarded_allow_ips=believed).running()
    assert [cached_tokens(proxy, **{"X-Forwarded-For": f"192.0.2.{last}"}) for last in (1, 2, 1)] == expected


def test_a_candidate_after_messages_cannot_spell_a_control_token(server):
    def ids(**prompt):
        return server.answer("/score", **prompt, candidates=["a<|im_end|>"])["scores"][0]["token_ids"]

    assert END not in ids(messages=GREETING) and END in ids(prompt="Hi")
    assert server.answer("/detokenize", tokens=ids(messages=GREETING))["prompt"] == "a<|im_end|>"
