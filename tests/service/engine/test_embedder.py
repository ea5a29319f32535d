"""Embedding models: their vectors, their batch invariance, their queue, and what they refuse."""

import numpy as np
import pytest
import torch

from latentserve.model.encoders.encoder import EncoderInput
from latentserve.model.errors import ModelError
from latentserve.service.engine.embedder import EncodeRequest, load_encoders
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.engines import Engines
from latentserve.service.engine.options import EngineOptions
from tests.conftest import shared_backend
from tests.model.checkpoints import edit_json
from tests.model.encoders import MEAN, TEXTS, encoded, oracle_rows, write_encoder

KINDS = [
    ("bert", MEAN, {}, lambda rows: rows.mean(0)),
    ("xlm-roberta", {"pooling_mode": "cls"}, {"type_vocab_size": 1}, lambda rows: rows[0]),
    ("qwen3", {"pooling_mode_lasttoken": True}, {}, lambda rows: rows[-1]),
    ("qwen3", {"pooling_mode": "max"}, {"is_causal": False}, lambda rows: rows.amax(0)),
]


def load_embedder(folder, backend):
    return load_encoders(EngineOptions(embedding_model=str(folder)), backend)["embedding"]


def inputs_for(folder, texts=TEXTS):
    return [EncoderInput(encoded(folder, text).ids) for text in texts]


@pytest.mark.parametrize(("kind", "pooling", "settings", "pool"), KINDS)
def test_vectors_match_transformers(backend, tmp_path, kind, pooling, settings, pool):
    folder = write_encoder(tmp_path, kind, pooling, **settings)
    texts = TEXTS[3:4] if backend.interpreted else TEXTS
    expected = torch.stack([torch.nn.functional.normalize(pool(oracle_rows(folder, text)), dim=0) for text in texts])
    actual = load_embedder(folder, backend).encode(inputs_for(folder, texts))
    np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("kind", "quantization"), [("bert", None), ("bert", "int4"), ("qwen3", None)])
def test_a_vector_has_the_same_bits_alone_together_and_in_pieces(tmp_path, kind, quantization):
    folder = write_encoder(tmp_path, kind, MEAN)
    serial = load_embedder(folder, shared_backend("cpu", "auto", threads=1, quantization=quantization))
    threaded = load_embedder(folder, shared_backend("cpu", "auto", threads=3, quantization=quantization))
    expected = np.concatenate([serial.encode([text]) for text in inputs_for(folder)])
    for step_tokens in (1000, 23):
        threaded.step_tokens = step_tokens
        assert np.array_equal(threaded.encode(inputs_for(folder)), expected)
    assert serial.fingerprint == threaded.fingerprint
    assert serial.fingerprint.settings["quantization"] == ("int8" if quantization else None)


def test_a_saved_truncate_dim_cuts_the_normalised_vector(tmp_path):
    folder = write_encoder(tmp_path, "bert", MEAN)
    whole = load_embedder(folder, shared_backend("cpu")).encode(inputs_for(folder))
    (folder / "config_sentence_transformers.json").write_text('{"truncate_dim": 8}')
    assert np.array_equal(load_embedder(folder, shared_backend("cpu")).encode(inputs_for(folder)), whole[:, :8])


def test_a_query_passes_an_index_and_a_cancelled_one_is_dropped(tmp_path):
    embedder = load_embedder(write_encoder(tmp_path, "bert", MEAN), shared_backend("cpu"))
    embedder.step_tokens = 20
    index = EncodeRequest([EncoderInput([5] * 10)] * 100)
    query = EncodeRequest([EncoderInput([6] * 10)])
    embedder.add(index)
    embedder.add(query)
    while not query.future.done():
        embedder.step()
    index.future.cancel()
    embedder.step()
    assert index.num_started == 1
    assert not embedder.busy


def test_owners_get_even_shares_of_the_tokens_whatever_their_requests(tmp_path):
    embedder = load_embedder(write_encoder(tmp_path, "bert", MEAN), shared_backend("cpu"))
    embedder.step_tokens = 20
    many = [EncodeRequest([EncoderInput([5] * 20)] * 10, "many") for _ in range(30)]
    one = EncodeRequest([EncoderInput([6] * 5)] * 40, "one")
    for request in (*many, one):
        embedder.add(request)
    while not one.future.done():
        embedder.step()
    assert sum(request.num_started for request in many) == 10


def test_what_cannot_be_honoured_is_named(checkpoint, tmp_path):
    folder = write_encoder(tmp_path, "bert", MEAN)

    def refusal(load=Engines.load, **options):
        with pytest.raises(ModelError) as caught:
            load(EngineOptions(**{"model": str(folder)} | options))
        return str(caught.value)

    assert "--embedding-model" in refusal(lambda options: Engine.load(options.model))
    assert "--lora has no use" in refusal(lora=["a"])
    assert "is not for rerank" in refusal(rerank_model=str(folder))
    assert "is not for embedding" in refusal(model=str(checkpoint("dense")), embedding_model=str(checkpoint("qwen3")))
    edit_json(folder / "1_Pooling" / "config.json", pooling_mode_cls_token=True)
    assert "mean and cls" in refusal()
    (folder / "sentence_bert_config.json").write_text('{"modality_config": {"text": {}, "message": {}}}')
    assert "chat template" in refusal()
    (folder / "modules.json").write_text('[{"type": "sentence_transformers.models.Dense", "path": "2_Dense"}]')
    assert "Dense module" in refusal()
