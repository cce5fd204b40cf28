"""`patch_model` on a `SentenceTransformer` or a `CrossEncoder` itself."""

import copy

import pytest
import sentence_transformers as st
import torch
from datasets import Dataset
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
from sentence_transformers.sentence_transformer import losses, modules

from hf_nested import patch_model
from tests import tiny
from tests.integrations import common
from tests.integrations.common import assert_same_training, texts
from tests.tiny import assert_close


def saved(folder, model_type, head="", side="right"):
    tiny.build(model_type, head, num_labels=1).save_pretrained(folder)
    common.tokenizer(encoder=True, padding_side=side).save_pretrained(folder)
    return str(folder)


def embedders(folder, model_type="bert", pooling="mean", side="right"):
    parts = [modules.Transformer(saved(folder, model_type, side=side)), modules.Pooling(32, pooling)]
    stock = st.SentenceTransformer(modules=parts, device="cpu")
    return patch_model(copy.deepcopy(stock)), stock


def rankers(folder):
    stock = st.CrossEncoder(saved(folder, "bert", "SequenceClassification"), device="cpu")
    return patch_model(copy.deepcopy(stock)), stock


@pytest.mark.parametrize(
    "settings",
    [("bert", "mean"), ("roberta", "cls"), ("modernbert", "max"), ("qwen3", "lasttoken", "left")],
    ids=str,
)
def test_encoding(tmp_path, attended, settings):
    models = embedders(tmp_path, *settings)
    assert_close(*(model.encode(texts(20), batch_size=8, convert_to_tensor=True) for model in models))
    assert any(len(set(lengths)) > 1 for lengths in attended)


def test_token_embeddings(tmp_path):
    ours, theirs = (model.encode(texts(9), output_value="token_embeddings") for model in embedders(tmp_path))
    assert_close(dict(enumerate(ours)), dict(enumerate(theirs)))


def test_ranking(tmp_path, attended):
    ours, theirs = (model.rank("w5 w6 w7", texts(12), batch_size=5) for model in rankers(tmp_path))
    assert [hit["corpus_id"] for hit in ours] == [hit["corpus_id"] for hit in theirs] and attended
    assert [hit["score"] for hit in ours] == pytest.approx([hit["score"] for hit in theirs], abs=1e-5)


@pytest.mark.parametrize("loss", [losses.MultipleNegativesRankingLoss, losses.CachedMultipleNegativesRankingLoss])
def test_training_an_embedder(tmp_path, attended, loss):
    data = Dataset.from_dict({"anchor": texts(12, 1), "positive": texts(12, 2)})
    arguments = st.SentenceTransformerTrainingArguments(str(tmp_path), **common.TRAINING)
    assert_same_training(
        *(st.SentenceTransformerTrainer(model, arguments, data, loss=loss(model)) for model in embedders(tmp_path))
    )
    assert attended


def test_training_a_ranker(tmp_path, attended):
    data = Dataset.from_dict({"query": texts(12, 1), "passage": texts(12, 2), "label": [0.0, 1.0] * 6})
    arguments = st.CrossEncoderTrainingArguments(str(tmp_path), **common.TRAINING)
    assert_same_training(
        *(st.CrossEncoderTrainer(x, arguments, data, loss=BinaryCrossEntropyLoss(x)) for x in rankers(tmp_path))
    )
    assert attended


def test_the_saved_files_are_stock(tmp_path):
    for name, model in zip(("ours", "theirs"), embedders(tmp_path)):
        model.save(str(tmp_path / name), create_model_card=False)
    ours, theirs = (
        {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}
        for folder in (tmp_path / "ours", tmp_path / "theirs")
    )
    assert ours == theirs and len(ours) > 4
    assert torch.is_tensor(st.SentenceTransformer(str(tmp_path / "ours")).encode("w5", convert_to_tensor=True))
