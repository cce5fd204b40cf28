"""`pipeline()` with a `batch_size`."""

import copy

import pytest
import torch
from transformers import pipeline

from hf_nested import patch_model
from tests import tiny
from tests.integrations import common
from tests.integrations.common import texts


def assert_same(ours, theirs):
    ours, theirs = (torch.utils._pytree.tree_flatten(results) for results in (ours, theirs))
    assert ours[1] == theirs[1] and ours[0] == pytest.approx(theirs[0], abs=3e-5)


def pipelines(task, model_type, head, **tokenizer):
    stock = tiny.build(model_type, head)
    tokenizer = common.tokenizer(model_type in tiny.ENCODERS, **tokenizer)
    return [pipeline(task, model, tokenizer=tokenizer) for model in (patch_model(copy.deepcopy(stock)), stock)]


@pytest.mark.parametrize(
    ("task", "model_type", "head", "options"),
    [
        ("text-classification", "distilbert", "SequenceClassification", {"top_k": None}),
        ("text-classification", "llama", "SequenceClassification", {}),
        ("zero-shot-classification", "roberta", "SequenceClassification", {"candidate_labels": ["w5", "w6 w7"]}),
        ("token-classification", "bert", "TokenClassification", {}),
        ("token-classification", "modernbert", "TokenClassification", {"aggregation_strategy": "simple"}),
        ("fill-mask", "roberta", "LM", {"top_k": 3}),
    ],
)
def test_scores(attended, task, model_type, head, options):
    inputs = [f"{text} [M] w9" if task == "fill-mask" else text for text in texts(10)]
    assert_same(*(run(inputs, batch_size=4, **options) for run in pipelines(task, model_type, head)))
    assert any(len(set(lengths)) > 1 for lengths in attended)


def test_features(attended):
    """In a batch, stock also returns rows for the padding. Those are zeros here."""
    ours, theirs = (
        run(texts(10), batch_size=4, return_tensors=True) for run in pipelines("feature-extraction", "bert", "")
    )
    for text, features, expected in zip(texts(10), ours, theirs, strict=True):
        length = len(text.split()) + 2
        assert features.shape == expected.shape and not features[:, length:].any()
        tiny.assert_close(features[:, :length], expected[:, :length])
    assert attended


@pytest.mark.parametrize("options", [{"do_sample": False}, {"do_sample": True, "num_return_sequences": 2}])
def test_generation(attended, options):
    results = []
    for run in pipelines("text-generation", "qwen2", "LM", padding_side="left"):
        torch.manual_seed(0)
        results.append(run(texts(7), batch_size=4, max_new_tokens=6, **options))
    assert results[0] == results[1] and attended
