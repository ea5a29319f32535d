"""Getting and deleting a stored response, through the `openai` package."""

import openai
import pytest

from tests.end_to_end.servers import refusal

BODY = {"model": "tiny", "input": "Hi", "max_output_tokens": 4, "metadata": {"a": "b\nc"}}


@pytest.fixture
def responses(hermes):
    with openai.OpenAI(base_url=f"{hermes.url}/v1", api_key="unused", max_retries=0) as client:
        yield client.responses


def test_a_response_comes_back_as_it_was_given_until_it_is_deleted(hermes, responses):
    first = responses.create(**BODY)
    *_, last_event = responses.create(**BODY, previous_response_id=first.id, stream=True)
    second = last_event.response
    assert responses.retrieve(first.id) == first and responses.retrieve(second.id) == second

    assert hermes.delete(f"/v1/responses/{first.id}").json() == {"id": first.id, "object": "response", "deleted": True}
    for action in (responses.retrieve, responses.delete, lambda id: responses.create(**BODY, previous_response_id=id)):
        with pytest.raises(openai.NotFoundError):
            action(first.id)
    assert responses.create(**BODY, previous_response_id=second.id).usage.input_tokens > second.usage.input_tokens


def test_only_its_owner_reaches_a_response(hermes, responses):
    response = responses.create(**BODY)
    path = f"/v1/responses/{response.id}"
    with hermes.from_address("127.0.0.2") as other:
        assert refusal(other.get(path), 404) == refusal(other.delete(path), 404)
    for id in (responses.create(**BODY, store=False).id, response.output[0].id):
        assert refusal(hermes.get(f"/v1/responses/{id}"), 404)["code"] == "response_not_found"
    assert refusal(hermes.get(path, params={"stream": "true"}))["param"] == "stream"
    assert hermes.head(path).status_code == 200
    responses.delete(response.id)
    reference = [{"type": "item_reference", "id": response.output[0].id}]
    assert refusal(hermes.post("/v1/responses", json={"input": reference}), 404)["code"] == "item_not_found"
