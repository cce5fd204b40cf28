"""Going on from a `NestedCache` that an earlier call left in an awkward state."""

import pickle

import pytest
import torch

from hf_nested import NestedCache, nested_tensor
from hf_nested.compat import CACHE
from hf_nested.generation.forward import CHUNK_TOKENS
from tests.generation.common import ENDS, alone, padded, pair, prompts

SETTINGS = {"max_new_tokens": 8, "eos_token_id": ENDS}


def with_replies(sequences):
    return [torch.cat(parts) for parts in zip(sequences, prompts((2, 11, 1, 3, 4, 1)))]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"num_beams": 3}, {"num_beams": 3}),
        ({"num_beams": 2}, {}),
        ({}, {"num_beams": 2}),
        ({}, {"prefill_chunk_size": 3}),
    ],
)
def test_two_turns_with_different_settings(first, second):
    (stock, patched), cache = pair("qwen2"), NestedCache()
    with torch.inference_mode():
        rows = with_replies(patched.generate(nested_tensor(prompts()), **SETTINGS, **first, **{CACHE: cache}))
    sequences = patched.generate(
        nested_tensor(rows), **SETTINGS, **second, **{CACHE: pickle.loads(pickle.dumps(cache))}
    )
    assert sequences.tolist() == alone(stock, rows, **SETTINGS, **second)


@pytest.mark.parametrize("first", [True, False])
def test_one_turn_under_autocast(first):
    patched, cache, rows = pair("qwen2")[1], NestedCache(), prompts()
    for is_half in (first, not first):
        with torch.autocast("cpu", torch.bfloat16, is_half):
            sequences = patched.generate(nested_tensor(rows), **SETTINGS, **{CACHE: cache})
        assert cache.lengths.tolist() == [len(sequence) - 1 for sequence in sequences]
        rows = with_replies(sequences)


def test_only_the_new_tokens():
    (stock, patched), batch = pair("llama"), padded(prompts())
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, 8), value=1)

    def second_turn(**settings):
        settings = SETTINGS | settings | {CACHE: NestedCache()}
        sequences = patched.generate(**batch, **settings)
        return sequences, patched.generate(sequences[:, -1:], attention_mask=mask, **settings)

    first, second = second_turn(min_new_tokens=8)
    assert torch.equal(second, stock.generate(first, attention_mask=mask, **SETTINGS, min_new_tokens=8)[:, 19:])
    with pytest.raises(ValueError, match="whole conversation"):  # it lacks the ends of the rows that finished early
        second_turn()


def test_a_prefill_that_fails_halfway(monkeypatch):
    monkeypatch.setitem(CHUNK_TOKENS, "cpu", 5)
    (stock, patched), cache, rows = pair("mistral"), NestedCache(), prompts()
    with pytest.raises(IndexError):
        patched(nested_tensor([*rows[:-1], torch.tensor([255])]), **{CACHE: cache})
    with pytest.raises(ValueError, match="a call failed"):
        patched(nested_tensor(rows), **{CACHE: cache})
    assert patched.generate(nested_tensor(rows), **SETTINGS, **{CACHE: cache}).tolist() == alone(
        stock, rows, **SETTINGS
    )
