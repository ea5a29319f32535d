from concurrent.futures import ThreadPoolExecutor

from latentserve.service.engine.engine import Engine
from tests.end_to_end.servers import serving
from tests.model.adapters import nudged
from tests.service.requests import tokens

ROUTE = "/update_weights_from_disk"
BODY = {"prompt": tokens(40), "max_tokens": 30, "ignore_eos": True, "logprobs": True, "prompt_logprobs": True}


def test_the_route_is_off_unless_asked_for(server):
    assert server.post(ROUTE, json={"model_path": "."}).status_code == 404


def test_under_load_each_answer_is_whole_from_the_weights_that_it_names(checkpoint, tmp_path):
    folders = [nudged(checkpoint("dense"), tmp_path / "new"), checkpoint("dense")]
    with serving(folders[1], tmp_path / "log", "--enable-weight-updates") as server, ThreadPoolExecutor(4) as clients:

        def ask(_=None):
            answer = server.answer(**BODY)
            return answer["system_fingerprint"], (*answer["prompt_logprobs"], *answer["logprobs"])

        quiet = dict(server.answer(ROUTE, model_path=str(folder)) and ask() for folder in folders)
        assert [*quiet] == [Engine.load(str(folder), kv_cache_tokens=64).fingerprint.name for folder in folders]
        seen = set()
        for folder in folders * 3:
            answers = clients.map(ask, range(12))
            assert server.answer(ROUTE, model_path=str(folder))["system_fingerprint"] == ask()[0]
            seen |= set(answers)
        assert seen == set(quiet.items()) and len(set(quiet.values())) == 2
        refused = server.post(ROUTE, json={"model_path": str(checkpoint("qwen3"))})
        assert (refused.status_code, refused.json()["error"]["param"], ask()[0]) == (400, "model_path", [*quiet][1])
