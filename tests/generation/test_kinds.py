"""Generation in encoder-decoders, and in models that a `NestedCache` does not fit."""

import copy

import pytest
import torch
from transformers import CONFIG_MAPPING

from benchmarks.sweep.architectures import build
from hf_nested import NestedCache, nested_tensor, patch_model
from hf_nested.compat import CACHE
from tests.generation.common import ENDS, alone, cache_in, padded, prompts
from tests.tiny import assert_close

SETTINGS = {"max_new_tokens": 9, "eos_token_id": ENDS, "pad_token_id": 1, "forced_eos_token_id": None}
SEARCHES = [{}, {"num_beams": 3, "num_return_sequences": 2}, {"num_beams": 2, "encoder_no_repeat_ngram_size": 1}]


def pair(model_type):
    stock = build(model_type)
    head = stock.get_output_embeddings()
    head.weight = torch.nn.Parameter(torch.randn_like(head.weight))  # tied, it would repeat its last token
    stock.generation_config.decoder_start_token_id = 2
    return stock, patch_model(copy.deepcopy(stock))


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("model_type", ["t5", "bart", "marian"])
def test_encoder_decoders(model_type, search):
    stock, patched = pair(model_type)
    rows, settings = prompts(), SETTINGS | search
    outputs = patched.generate(**padded(rows, "right"), **settings, return_dict_in_generate=True)
    assert torch.equal(outputs.sequences, stock.generate(**padded(rows, "right"), **settings))
    assert patched.generate(nested_tensor(rows), **settings).tolist() == alone(stock, rows, **settings)

    sources = cache_in(outputs).cross_attention_cache
    assert sources.lengths.tolist() == [len(row) for row in rows for _ in range(search.get("num_beams", 1))]
    token_bytes = sum(2 * layer.keys[0][:, 0].nbytes for layer in sources.layers)
    assert sources.occupied_bytes == sum(map(len, rows)) * token_bytes


@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_an_encoder_decoder_by_hand(model_type):
    stock, patched = pair(model_type)
    batch, cache, targets = padded(prompts(), "right"), NestedCache(), torch.randint(9, 60, (6, 25))
    steps = [
        patched(**batch, decoder_input_ids=ids, **{CACHE: cache}).logits for ids in targets.split([10, 1, 3, 11], 1)
    ]
    assert_close(torch.cat(steps, 1), stock(**batch, decoder_input_ids=targets).logits, 1e-4)


@pytest.mark.parametrize("kind", ["assistant", "prompt", "padded prompt", "encoded"])
def test_other_ways_to_call_an_encoder_decoder(kind):
    results = []
    for model, helper in zip(pair("t5"), pair("t5")):
        torch.manual_seed(0)
        batch = padded(prompts((7,) if kind == "assistant" else (7, 3)), "right")
        if kind == "assistant":
            batch["assistant_model"] = helper
        elif kind == "encoded":
            batch = {"encoder_outputs": model.get_encoder()(**batch), "attention_mask": batch["attention_mask"]}
        else:
            targets = padded(prompts((4, 2 if "padded" in kind else 4)))
            batch |= {f"decoder_{name}": x for name, x in targets.items()}
        results.append(model.generate(**batch, **SETTINGS | {"min_new_tokens": 8}))
    assert torch.equal(*results)


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize(
    ("model_type", "is_nested"),
    [("mixtral", True), ("deepseek_v3", True), ("gpt_oss", True), ("lfm2", False), ("mamba", False), ("bloom", False)],
)
def test_decoders_of_other_kinds(model_type, is_nested, beams):
    stock, patched = pair(model_type)
    rows, settings = prompts(), SETTINGS | {"num_beams": beams, "output_scores": True}
    outputs = patched.generate(**padded(rows), **settings, return_dict_in_generate=True)
    assert isinstance(cache_in(outputs), NestedCache) == is_nested
    assert torch.equal(outputs.sequences, stock.generate(**padded(rows), **settings))

    outputs = patched.generate(nested_tensor(rows), **settings, return_dict_in_generate=True)
    assert outputs.sequences.tolist() == alone(stock, rows, **settings)
    third = stock.generate(rows[2][None], **settings, return_dict_in_generate=True)
    assert_close(outputs.scores[0][2 * beams], third.scores[0][0], 1e-4)


@pytest.mark.parametrize("beams", [1, 2])
def test_sources_that_are_encoded_and_nested(beams):
    stock, patched = pair("t5")
    rows, settings = prompts(), SETTINGS | {"num_beams": beams}
    encoded = patched.get_encoder()(input_ids=nested_tensor(rows))
    assert patched.generate(encoder_outputs=encoded, **settings).tolist() == alone(stock, rows, **settings)


@pytest.mark.parametrize(("model_type", "is_nested"), [("gpt2", True), ("gemma3", False)])
def test_token_types_that_are_embedded_or_shape_the_mask(model_type, is_nested):
    (stock, patched), batch = pair(model_type), padded(prompts())
    batch["token_type_ids"] = batch["input_ids"] % 2 * batch["attention_mask"]
    outputs = patched.generate(**batch, **SETTINGS, return_dict_in_generate=True)
    assert isinstance(cache_in(outputs), NestedCache) == is_nested
    assert torch.equal(outputs.sequences, stock.generate(**batch, **SETTINGS))


@pytest.mark.skipif("dory" not in CONFIG_MAPPING, reason="this version of transformers lacks the model")
@pytest.mark.parametrize("mode", ["per_loop", "last_loop"])
def test_a_model_that_arranges_the_layers_of_its_cache(mode):
    stock, rows = build("dory"), prompts()
    stock.config.recurrent_kv_cache_mode = mode
    patched, batch = patch_model(copy.deepcopy(stock)), padded(rows + rows)
    settings = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    assert_close(*(torch.stack(model.generate(**batch, **settings).logits) for model in (patched, stock)), 1e-4)
    assert_close(patched(**batch).logits[:, -1], stock(**batch).logits[:, -1], 1e-4)
