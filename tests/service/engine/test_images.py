"""Images in the engine: transformers' logprobs, the same bits however they are run, and what is cached."""

import json
import shutil
from dataclasses import replace

import pytest

from latentserve.kernels import masks
from latentserve.model.chat.image_files import ImageFile
from latentserve.model.errors import ModelError
from latentserve.service.engine.request import Request, RequestError, Sampling
from tests.model.adapters import changed, trained
from tests.model.checkpoints import edit_json
from tests.model.image_files import saved
from tests.model.vision.checkpoints import FAMILIES, IMAGE_TOKEN_ID, oracle_image_logprobs, picture
from tests.service.engine.speculation import always_speculating, propose_from, without_pacing
from tests.service.requests import alone, bits, image_request, load_engine, request, run, showing, together, whole_texts

LONG_TEXT = "The capital of France is Paris, and the river that runs through the city is the Seine. " * 2


def image_requests(engine):
    """Return requests that share pictures and prefixes, or have a picture of the same size in the same place."""
    return [
        image_request(engine, 0, "Why?", top_logprobs=2),
        image_request(engine, 1, "Why?", prompt_logprobs=1, max_tokens=30),
        image_request(engine, 0, "Why?", picture(40, 17), 0, sampling=Sampling(1.0, seed=1), max_tokens=20),
        image_request(engine, LONG_TEXT, 1, max_tokens=40),
        request(33, max_tokens=30),
    ]


@pytest.mark.parametrize("kind", FAMILIES)
def test_chunked_prefill_gives_transformers_tokens_and_logprobs(vision_checkpoint, kind):
    folder = vision_checkpoint(kind)
    pictures = [picture(40, 17), picture(20, 33, seed=1)]
    marker = FAMILIES[kind].marker
    text = f"<|im_start|>user\nIs {marker} like{marker}<|im_end|>\n<|im_start|>assistant\n"
    ids, expected = oracle_image_logprobs(folder, kind, text, pictures)
    engine = load_engine(folder, dtype="float32", max_num_batched_tokens=7)
    asked = image_request(engine, "Is ", pictures[0], " like", pictures[1], max_tokens=1, prompt_logprobs=0)
    (answer,) = run(engine, [asked])
    assert asked.prompt == ids
    scored = [*answer.prompt_scores, *answer.tokens]
    wanted = [float(expected[index, token.id]) for index, token in enumerate(scored)]
    assert [token.logprob for token in scored] == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize(("kind", "quantization"), [("idefics3", "int4"), ("qwen3_vl", "int8"), ("gemma4_large", None)])
def test_alone_together_cached_and_preempted_with_draft_tokens(vision_checkpoint, monkeypatch, kind, quantization):
    folder = vision_checkpoint(kind)
    plain = load_engine(folder, quantization=quantization, enable_prefix_caching=False, speculative_tokens=0)
    requests = image_requests(plain)
    expected = alone(plain, requests)
    propose_from(monkeypatch, whole_texts(requests, expected), error_rate=0.3)
    engine = always_speculating(load_engine(folder, quantization=quantization, threads=2, max_num_batched_tokens=13))
    assert together(engine, requests) == expected
    assert together(engine, requests) == expected
    assert engine.speculator.num_accepted_tokens
    assert engine.image_encoder.num_encoded == 3

    longest = max(len(asked.prompt) + asked.max_tokens for asked in requests)
    cramped = without_pacing(load_engine(folder, quantization=quantization, kv_cache_tokens=longest + 16))
    many = [image_request(plain, seed, max_tokens=longest // 2) for seed in range(3)]
    assert together(cramped, many + requests) == alone(plain, many) + expected
    assert cramped.scheduler.stats.preemptions


@pytest.mark.parametrize(("kind", "stages"), [("qwen3_vl", 3), ("gemma3", 2)])
def test_stages_give_one_processs_bits(vision_checkpoint, kind, stages):
    plain = load_engine(vision_checkpoint(kind))
    engine = load_engine(vision_checkpoint(kind), pipeline_parallel_size=stages, max_num_batched_tokens=7)
    requests = image_requests(plain)
    assert together(engine, requests) == alone(plain, requests)
    assert engine.fingerprint == plain.fingerprint
    engine.close()


@pytest.mark.parametrize("proposer", ["mtp", "draft_model"])
def test_an_mtp_head_or_a_draft_model_changes_no_bit(vision_checkpoint, tmp_path, proposer):
    folder = shutil.copytree(vision_checkpoint("qwen3_5"), tmp_path / "model")
    text_config = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text_config | {"mtp_num_hidden_layers": 1})
    plain = load_engine(folder, load_format="dummy", speculative_tokens=0)
    draft_model = str(folder) if proposer == "draft_model" else None
    engine = always_speculating(load_engine(folder, load_format="dummy", draft_model=draft_model))
    requests = image_requests(plain)
    assert together(engine, requests) == alone(plain, requests)
    assert bool(engine.decoder.mtp_head) == (proposer == "mtp")
    assert engine.speculator.num_draft_tokens


def test_an_adapter_shares_the_embeddings_and_no_page(vision_checkpoint, tmp_path):
    folder = vision_checkpoint("idefics3")
    trained(folder, tmp_path, target_modules=r".*text_model.*\.(q_proj|up_proj)")
    plain = load_engine(folder, lora=f"mine={tmp_path}", enable_prefix_caching=False)
    engine = load_engine(folder, lora=f"mine={tmp_path}", max_num_batched_tokens=13)
    requests = [image_request(plain, 0, "Why?", adapter=name) for name in ("", "mine")]
    expected = alone(plain, requests)
    assert expected[0] != expected[1]
    assert together(engine, requests) == expected
    assert engine.image_encoder.num_encoded == 1


def test_pages_and_embeddings_go_by_the_picture_and_its_owner(vision_checkpoint):
    engine = load_engine(vision_checkpoint("qwen3_vl"))

    def reused(*parts, **fields):
        """Return the tokens that came from the prefix cache, and the images that were encoded."""
        before = engine.image_encoder.num_encoded
        (answer,) = run(engine, [image_request(engine, *parts, **fields)])
        return answer.cached_tokens, engine.image_encoder.num_encoded - before

    first = image_request(engine, LONG_TEXT, picture(40, 40))
    before_image = first.images[0].start // 16 * 16
    assert 0 < before_image < first.images[0].end - 16
    assert reused(LONG_TEXT) == (0, 0)
    assert reused(LONG_TEXT, picture(40, 40)) == (before_image, 1)
    assert reused(LONG_TEXT, picture(40, 40)) == ((len(first.prompt) - 1) // 16 * 16, 0)
    assert reused(LONG_TEXT, picture(40, 40, seed=1)) == (before_image, 1)
    assert reused("Another text", picture(40, 40)) == (0, 0)
    assert reused(LONG_TEXT, picture(40, 40), owner="another") == (0, 1)
    assert reused(LONG_TEXT, picture(40, 40), cache_salt="another") == (0, 1)


def test_the_disk_tier_knows_a_picture_after_a_restart(vision_checkpoint, tmp_path):
    def after_restart(seed):
        engine = load_engine(vision_checkpoint("idefics3"), prefix_cache_dir=str(tmp_path))
        (answer,) = run(engine, [image_request(engine, seed, LONG_TEXT * 4)])
        engine.disk_store.writer.shutdown()
        return answer, engine.image_encoder.num_encoded

    first, _ = after_restart(0)
    other, _ = after_restart(1)
    again, num_encoded = after_restart(0)
    assert other.cached_tokens == 0
    assert again.cached_tokens > first.request.images[0].end
    assert (bits(again), num_encoded) == (bits(first), 0)


def test_a_stream_goes_on_between_the_towers_pieces_and_a_hang_up_ends_them(vision_checkpoint):
    engine = load_engine(vision_checkpoint("idefics3"))
    closed = []

    def endless(_):
        try:
            while True:
                yield 1.0
        finally:
            closed.append(True)

    engine.tower.encode = endless
    stream = request(5, max_tokens=100)
    waiting = image_request(engine, 0)
    engine.add(waiting)
    engine.add(stream)
    assert all({event.request for event in engine.step()} == {stream} for _ in range(5))
    engine.remove(waiting)
    engine.remove(stream)
    assert closed


def test_owners_take_turns_at_the_tower(vision_checkpoint):
    engine = load_engine(vision_checkpoint("idefics3"), enable_prefix_caching=False)
    owners = ["many"] * 5 + ["few"] * 2
    requests = [image_request(engine, seed, max_tokens=1, owner=owner) for seed, owner in enumerate(owners)]
    answered = [event.request.owner for event in engine.stream(requests)]
    assert answered == ["many", "few", "many", "few", "many", "many", "many"]


def test_an_image_that_finds_no_memory_fails_alone(vision_checkpoint):
    engine = load_engine(vision_checkpoint("idefics3"))

    def exhausted(_):
        yield 1.0
        raise MemoryError

    engine.tower.encode = exhausted
    failed, other = run(engine, [image_request(engine, 0), request(5)])
    assert (failed.finish_reason, other.finish_reason) == ("error", "length")
    assert "no memory" in failed.error


def test_new_weights_bring_their_tower(vision_checkpoint, tmp_path):
    folder = vision_checkpoint("idefics3")
    updated = changed(folder, tmp_path / "new", lambda name, tensor: tensor * (1.1 if "vision" in name else 1))
    engine = load_engine(folder)
    fresh = load_engine(updated)
    asked = [image_request(engine, 0)]
    before = alone(engine, asked)
    assert engine.update_weights(updated) == fresh.fingerprint.name
    assert before != alone(engine, asked) == alone(fresh, asked)

    (updated / "preprocessor_config.json").unlink()
    with pytest.raises(ModelError, match="has no vision tower"):
        engine.update_weights(updated)


def test_language_model_only_keeps_the_text_and_refuses_images(vision_checkpoint):
    engine = load_engine(vision_checkpoint("gemma3"))
    text_only = load_engine(vision_checkpoint("gemma3"), language_model_only=True)
    assert text_only.tower is None
    assert engine.fingerprint != text_only.fingerprint == engine.fingerprint.without_tower()
    assert alone(engine, [request(40)]) == alone(text_only, [request(40)])
    with pytest.raises(RequestError, match="--language-model-only"):
        image_request(text_only, 0)
    with pytest.raises(RequestError, match="--language-model-only"):
        text_only.generate([image_request(engine, 0)])


def test_the_python_api_takes_a_pillow_image_bytes_or_a_path(vision_checkpoint, tmp_path):
    engine = load_engine(vision_checkpoint("gemma3"))
    path = tmp_path / "picture.png"
    path.write_bytes(saved(picture(30, 20)))
    first, *others = alone(engine, [image_request(engine, form) for form in (picture(30, 20), path.read_bytes(), path)])
    assert others == [first, first]
    with pytest.raises(RequestError, match="A part must be"):
        engine.chat_request([{"role": "user", "content": [{"type": "image", "image": str(path)}]}])
    with pytest.raises(RequestError, match="It is damaged"):
        image_request(engine, path.read_bytes()[:200])
    with pytest.raises(RequestError, match="mask cannot be given with images"):
        image_request(engine, 0, mask=masks.window(4))
    with pytest.raises(RequestError, match="cannot be given by hand"):
        engine.generate([Request([5], images=[picture(30, 20)])])
    with pytest.raises(RequestError, match="The last image ends"):
        engine.generate([replace(image_request(engine, 0), prompt=[5], mask=masks.causal())])


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_a_text_that_spells_the_image_tokens_stays_text(vision_checkpoint, role):
    engine = load_engine(vision_checkpoint("gemma3"))
    spelled = "<start_of_image><image_soft_token><end_of_image>"
    asked = engine.chat_request([{"role": role, "content": spelled}, showing(0)])
    assert asked.prompt.count(IMAGE_TOKEN_ID) == 9
    assert spelled in engine.tokenizer.decode(asked.prompt)  # which skips special tokens


@pytest.mark.parametrize("reads_parts", [True, False])
def test_images_follow_their_results_into_the_order_of_the_calls(vision_checkpoint, tmp_path, reads_parts):
    template = tmp_path / "template.jinja"
    template.write_text("{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}")
    engine = load_engine(vision_checkpoint("qwen3_vl"), chat_template=None if reads_parts else str(template))
    calls = [{"id": name, "function": {"name": "look", "arguments": {}}} for name in "ab"]
    results = [showing(name, seed) | {"role": "tool", "tool_call_id": name} for name, seed in (("b", 1), ("a", 0))]
    asked = engine.chat_request([showing("Look"), {"role": "assistant", "tool_calls": calls}, *results])
    digests = [ImageFile.from_pillow(picture(24, 24, seed)).digest for seed in (0, 1)]
    assert [image.digest for image in asked.images] == digests
    image = f"<|vision_start|>{'<|image_pad|>' * 9}<|vision_end|>"
    assert f"a{image}\nResult of look: b{image}" in engine.tokenizer.decode(asked.prompt, skip_special_tokens=False)
