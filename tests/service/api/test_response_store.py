"""The Responses API's store keeps to its memory limit, and shares it fairly between owners."""

import pytest

from latentserve.service.api.http.errors import ApiError
from latentserve.service.api.openai import response_store
from latentserve.service.api.openai.response_store import ITEM, ResponseStore, parse_conversation


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(response_store, "MAX_BYTES", 100_000)
    return ResponseStore()


def keep(store, owner, id, content):
    item = ITEM.validate_python({"type": "message", "role": "user", "content": content})
    store.put(owner, parse_conversation([item])[1], {"id": id, "output": []})


def test_it_keeps_to_its_bound_and_the_least_recently_used_go_first(store):
    for number in range(100):
        keep(store, "owner", f"resp_{number}", f"{number:10000}")
        assert store.look_up("owner", "resp_0", []) and store.num_bytes <= 100_000
    assert store.look_up("owner", "resp_95", [])
    with pytest.raises(ApiError, match="expired"):
        store.look_up("owner", "resp_90", [])


def test_the_owner_that_holds_most_loses_first(store):
    keep(store, "modest", "resp_modest", "Hello")
    for number in range(9):
        keep(store, "greedy", f"resp_{number}", f"{number:15000}")
    (item,), _ = parse_conversation(store.look_up("modest", "resp_modest", []))
    assert item.content == "Hello" and store.look_up("greedy", "resp_8", [])
    with pytest.raises(ApiError, match="expired"):
        store.look_up("greedy", "resp_0", [])


def test_two_greedy_owners_end_with_even_shares(store):
    for owner in ("first", "second"):
        for number in range(20):
            keep(store, owner, f"resp_{number}", f"{number:9000}")
    assert store.look_up("first", "resp_16", []) and store.look_up("second", "resp_16", [])


def test_deleting_gives_back_all_that_no_other_response_needs(store):
    keep(store, "owner", "resp_0", "Shared")
    num_bytes = store.num_bytes
    keep(store, "owner", "resp_1", "Shared")
    keep(store, "owner", "resp_2", "Its own")
    store.delete("owner", "resp_2")
    store.delete("owner", "resp_0")
    assert store.num_bytes == num_bytes and store.look_up("owner", "resp_1", [])
    store.delete("owner", "resp_1")
    assert store.num_bytes == 0


@pytest.mark.parametrize(
    ("item", "field", "part"),
    [
        ({"type": "message", "role": "user"}, "content", {"type": "input_text", "text": ""}),
        ({"type": "function_call_output", "call_id": "a"}, "output", {"type": "input_text", "text": ""}),
        ({"type": "reasoning"}, "summary", {"text": ""}),
    ],
)
def test_many_empty_parts_are_stored_as_their_text(item, field, part):
    _, (stored,) = parse_conversation([ITEM.validate_python(item | {field: [part] * 1000})])
    assert stored.data.count(b"{") <= 2 and stored.data.count(rb"\n") == 999
