"""Prefix sharing: the stock results, from fewer tokens."""

import copy
import random

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers.integrations.neftune import activate_neftune
from transformers.masking_utils import create_bidirectional_mask

from benchmarks.sweep.architectures import build
from hf_nested import NestedCache, nested_tensor, patch_model, patch_report
from hf_nested.attention.prefixes import Prefixes
from hf_nested.compat import CACHE, cache_of
from tests import tiny
from tests.tiny import assert_close

REAL, DISTINCT = 49, 23


def tree():
    """Branches at two depths, a duplicate, a prefix of another, and a stranger."""
    stem = list(range(10, 17))
    sequences = [[*stem, 20, 21, 22], [30, 31, 32, 33, 34], [*stem, 20, 23, 24, 25], stem[:5], [*stem, 20, 21, 22]]
    sequences.append([*stem[:3], 40, 41, 42, 43, 44])
    return [{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in sequences]


def computed(model, **batch):
    """A call's outputs, and the most rows that a layer multiplied."""
    model(**batch)  # the probe runs on first use
    with tiny.Watch() as watch:
        outputs = model(**batch)
    return outputs, watch.rows


@pytest.mark.parametrize("seed", range(20))
def test_the_tree_has_each_prefix_once(seed):
    draw = random.Random(seed)
    sequences = [[draw.choice([1, 256]) for _ in range(draw.randrange(7))] for _ in range(12)]
    wholes = [tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))]
    found = Prefixes.find(np.array([[x[-1], len(x)] for x in wholes]), np.array(list(map(len, sequences))))
    distinct = [wholes[index] for index in found.distinct]
    assert sorted(distinct) == sorted(set(wholes)) and [distinct[index] for index in found.sources] == wholes
    assert all(len(whole) == 1 or whole[:-1] in distinct[:index] for index, whole in enumerate(distinct))
    assert [distinct[end - 1] for end in found.runs.cumsum()] == [tuple(sequences[i]) for i in found.sequences]


@pytest.mark.parametrize("form", ["nested", "right", "left", "left with positions", "checkpointed"])
@pytest.mark.parametrize("model_type", tiny.DECODERS)
def test_outputs_and_gradients(model_type, form):
    stock, patched = tiny.pair(model_type, "LM", use_cache=False)
    batch = tiny.padded(tree(), "left" if "left" in form else "right") | {"output_hidden_states": True}
    real = batch["attention_mask"].bool()
    if "positions" in form:
        batch["position_ids"] = (real.cumsum(1) - 1).clamp(min=0)
    if form == "checkpointed":
        patched.train().gradient_checkpointing_enable()
    ours = tiny.nested(tree()) | {"output_hidden_states": True} if form in ("nested", "checkpointed") else batch
    (outputs, rows), expected = computed(patched, **ours | {"output_hidden_states": False}), stock(**batch)
    with torch.no_grad():
        hidden = patched(**ours).hidden_states
    assert (DISTINCT in rows) != ((model_type, form) == ("gpt2", "left"))  # whose positions count the padding
    for actual, theirs in zip((outputs.logits, *hidden), (expected.logits, *expected.hidden_states)):
        assert_close(actual[real], theirs[real])
    assert_close(outputs.loss, expected.loss)
    assert_close(tiny.gradients(patched, outputs.loss), tiny.gradients(stock, expected.loss))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("form", [tiny.nested, tiny.padded])
def test_scoring_projects_each_distinct_token_once(form, mode):
    stock, patched = tiny.pair("gemma2", "LM")
    real = tiny.padded(tree())["attention_mask"].bool()
    with mode():
        outputs, rows = computed(patched, **form(tree()))
    assert rows == {DISTINCT} or mode is torch.inference_mode  # where the watch sees no products
    assert_close(outputs.logits[real], stock(**tiny.padded(tree())).logits[real])


def test_equal_lengths_and_pooling_heads():
    stock, patched = tiny.pair("llama", "SequenceClassification")
    batch = tiny.padded([tree()[0], tree()[4], {"input_ids": tree()[2]["input_ids"][:10], "labels": [0] * 10}])
    for ids in (batch["input_ids"], nested_tensor(batch["input_ids"])):
        outputs, rows = computed(patched, input_ids=ids)
        assert 12 in rows
        assert_close(outputs.logits, stock(batch["input_ids"]).logits)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_still_gets_its_stock_cache(side):
    stock, patched = tiny.pair("qwen2", "LM")
    batch = tiny.padded(tree(), side)
    real = batch["attention_mask"].bool()
    ours, theirs = (cache_of(model(**batch)).layers[1] for model in (patched, stock))
    assert_close(ours.keys.transpose(1, 2)[real], theirs.keys.transpose(1, 2)[real])
    assert_close(ours.values.transpose(1, 2)[real], theirs.values.transpose(1, 2)[real])


@pytest.mark.parametrize(
    "case",
    ["off", "dropout", "lora dropout", "neftune", "encoder", "bidirectional", "embeddings", "positions", "types"],
)
def test_it_steps_aside(case):
    model_type = {"encoder": "bert", "types": "gpt2"}.get(case, "llama")
    settings = {"dropout": {"attention_dropout": 0.1}, "bidirectional": {"is_causal": False}}.get(case, {})
    stock = tiny.build(model_type, "LM", **settings)
    patched = patch_model(copy.deepcopy(stock), share_prefixes=case != "off")
    batch = {"input_ids": tiny.nested(tree())["input_ids"]}
    rows = torch.ones_like(batch["input_ids"]) * torch.arange(6)[:, None]
    if case == "lora dropout":
        patched = get_peft_model(
            patched, LoraConfig(lora_dropout=0.1, target_modules=["q_proj"], init_lora_weights=False)
        )
    if case == "neftune":
        activate_neftune(patched, 5)
    if case == "embeddings":
        batch = {"inputs_embeds": stock.get_input_embeddings()(batch["input_ids"])}
    if case in ("positions", "types"):
        batch |= {"types": {"token_type_ids": rows}, "positions": {"position_ids": rows + (rows >= 0).cumsum(1)}}[case]
    is_random = "dropout" in case or case == "neftune"
    outputs, rows = computed(patched.train(is_random), **batch)
    assert REAL in rows and DISTINCT not in rows
    if is_random:
        assert not torch.equal(outputs.logits[0], outputs.logits[4])
        assert DISTINCT in computed(patched.eval(), **batch)[1]
    else:
        assert_close(outputs.logits[2], stock(**{name: x[2][None] for name, x in batch.items()}).logits[0])


@pytest.mark.parametrize("share", [True, False])
def test_the_cache_stores_a_prefix_once(share):
    stock = tiny.build("llama", "LM", tie_word_embeddings=False)
    patched, cache = patch_model(copy.deepcopy(stock), share_prefixes=share), NestedCache()
    batch = tiny.padded([{"input_ids": row["input_ids"]} for row in tree()], "left")
    batch |= {"min_new_tokens": 3, "max_new_tokens": 3}
    assert torch.equal(patched.generate(**batch, **{CACHE: cache}), stock.generate(**batch))
    assert cache.occupied_bytes == ((DISTINCT if share else REAL) + 2 * 6) * 256


@pytest.mark.parametrize("form", [tiny.nested, tiny.padded])
def test_it_shares_under_a_trainers_arguments(form):
    stock, patched = tiny.pair("llama", "LM")
    counts = {"num_items_in_batch": torch.tensor(5)}
    outputs, rows = computed(patched, **form(tree()), **counts)
    assert DISTINCT in rows and patch_report(patched).shared_tokens == 2 * (REAL - DISTINCT)
    assert_close(outputs.loss, stock(**tiny.padded(tree()), **counts).loss)


@pytest.mark.parametrize("use_cache", [True, False])
def test_positions_that_come_from_the_mask(use_cache):
    stock, batch = build("opt"), tiny.padded(tree(), "left") | {"use_cache": use_cache}
    real = batch["attention_mask"].bool()
    outputs, rows = computed(patch_model(copy.deepcopy(stock)), **batch)
    assert DISTINCT in rows
    assert_close(outputs.logits[real], stock(**batch).logits[real])


@pytest.mark.parametrize("case", ["prepared mask", "configuration"])
def test_attention_that_becomes_bidirectional_after_the_patch(case):
    batch, results = tiny.padded(tree()), []
    for model in tiny.pair("qwen2"):
        mask = batch["attention_mask"]
        if case == "configuration":
            model.config.is_causal = False
        else:
            mask = create_bidirectional_mask(model.config, torch.zeros(*mask.shape, 32), mask)
            mask = dict.fromkeys(model.config.layer_types, mask)
        results.append(model(batch["input_ids"], mask, use_cache=False)[0][batch["attention_mask"].bool()])
    assert_close(*results)


def test_gradients_of_hidden_states_and_of_torch_func():
    ids = torch.tensor([[5, 6, 7, 8], [5, 6, 7, 9]])

    def gradients(model):
        outputs = model(ids, output_hidden_states=True)
        weights = torch.func.grad(lambda own: torch.func.functional_call(model, own, ids).logits.square().mean())
        (hidden,) = torch.autograd.grad(outputs.logits.square().mean(), outputs.hidden_states[1])
        return weights(dict(model.named_parameters())) | {"hidden": hidden}

    assert_close(*map(gradients, tiny.pair("llama", "LM")))
