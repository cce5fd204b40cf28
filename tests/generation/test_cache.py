"""`NestedCache` under a loop of the user's own."""

import gc
import random
import weakref

import pytest
import torch

from hf_nested import NestedCache, NestedTensor, nested_tensor, patch_model
from hf_nested.compat import CACHE
from hf_nested.generation.forward import CHUNK_TOKENS
from hf_nested.generation.store import Store
from tests import tiny
from tests.generation.common import ENDS, cache_in, padded, pair, prompts
from tests.tiny import assert_close

TOKEN_BYTES = 2 * 2 * 2 * 8 * 4  # layers, keys and values, key heads, size, fp32


def step(model, cache, rows, **arguments):
    return model(nested_tensor(rows, dtype=torch.long), **{CACHE: cache}, **arguments)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("model_type", ["llama", "mistral", "gemma2", "gpt2"])
def test_any_series_of_steps_crops_and_selections(model_type, seed, monkeypatch):
    monkeypatch.setitem(CHUNK_TOKENS, "cpu", (7, 1000)[seed % 2])
    monkeypatch.setattr("hf_nested.generation.store.SPARE_TOKENS", 1)
    stock, patched = pair(model_type)
    cache, draw, history = NestedCache(), random.Random(seed), [[] for _ in range(4)]
    for _ in range(14):
        if undoes := draw.random() < 0.3:
            cache.activate_past_recording()
        most = draw.choice([1, 3, 14])
        new = [[draw.randrange(9, 11) for _ in range(draw.randint(not index, most))] for index in range(len(history))]
        logits = step(patched, cache, new).logits
        history = [old + tokens for old, tokens in zip(history, new)]
        for ours, tokens, whole in zip(logits, new, history):
            assert len(ours) == len(tokens)
            if tokens:
                assert_close(ours, stock(torch.tensor([whole])).logits[0, -len(tokens) :])
        if undoes:
            removed = [draw.randint(0, len(tokens)) for tokens in new]
            cache.crop([-count for count in removed])
            history = [whole[: len(whole) - count] for whole, count in zip(history, removed)]
        if draw.random() < 0.4:
            chosen = draw.choices(range(len(history)), k=draw.randint(1, 5))
            draw.choice([cache.reorder_cache, cache.batch_select_indices])(torch.tensor(chosen))
            history = [history[index] for index in chosen]
        assert cache.lengths.tolist() == list(map(len, history))


@pytest.mark.parametrize("head", ["", "LM"])
def test_a_padded_loop(head):
    stock, patched = tiny.pair("qwen3", head)
    cache, batch = NestedCache(), padded(prompts())
    ids, mask = batch["input_ids"], batch["attention_mask"]
    expected = stock(**batch)[0]
    for start, stop in ((0, 8), (8, 11), (11, 12)):
        ours, real = patched(ids[:, start:stop], mask[:, :stop], **{CACHE: cache})[0], mask[:, start:stop].bool()
        assert type(ours) is torch.Tensor and cache.get_seq_length() == stop
        assert_close(ours[real], expected[:, start:stop][real])
    with pytest.raises(ValueError, match="hides tokens"):
        patched(ids[:, -1:], mask.index_fill(1, torch.tensor(10), 0), **{CACHE: cache})


def test_cropping_columns_skips_padding():
    patched, cache = pair("llama")[1], NestedCache()
    patched(**padded(prompts((5, 2, 4)), "right"), **{CACHE: cache})
    cache.crop(-2)
    assert (cache.lengths.tolist(), cache.get_seq_length()) == ([3, 2, 3], 3)


def test_layers_hold_the_stock_keys_and_values():
    stock, patched = pair("qwen2")
    cache, rows = NestedCache(), prompts()
    assert cache_in(step(patched, cache, rows)) is cache
    assert isinstance(cache.layers[0].keys, NestedTensor) and cache.is_sliding == [True, False]
    for index, row in enumerate(rows):
        for ours, theirs in zip(cache.layers, cache_in(stock(row[None], use_cache=True)).layers, strict=True):
            assert_close(ours.keys[index], theirs.keys[0])
            assert_close(ours.values[index], theirs.values[0])


def test_nested_input_gets_a_cache_when_it_asks():
    stock, patched = pair("llama")
    rows = prompts((4, 9))
    with torch.no_grad():
        cache = cache_in(patched(nested_tensor([row[:-1] for row in rows]), use_cache=True))
    for ours, row in zip(step(patched, cache, [row[-1:] for row in rows]).logits, rows):
        assert_close(ours, stock(row[None]).logits[0, -1:])


def test_memory_follows_the_live_tokens(monkeypatch):
    patched, cache, lengths = pair("llama")[1], NestedCache(), [8, 8, 8, 2048]
    step(patched, NestedCache(), [[9]])
    pools, peaks, empty = weakref.WeakSet(), [], Store._empty

    def counted(store, like):
        pools.add(tensor := empty(store, like))
        peaks.append(sum(pool.nbytes for pool in pools))
        return tensor

    monkeypatch.setattr(Store, "_empty", counted)
    step(patched, cache, prompts(lengths), logits_to_keep=1)
    for _ in range(200):
        live = int(cache.lengths.sum())
        assert cache.occupied_bytes == live * TOKEN_BYTES
        assert cache.reserved_bytes <= max(peaks) <= 1.5 * (live + 32 * 4) * TOKEN_BYTES
        step(patched, cache, [[9]] * 4)
    assert len(peaks) == 2 * 4  # it has grown once
    cache.batch_select_indices([0, 1])
    assert cache.occupied_bytes == 2 * 208 * TOKEN_BYTES and cache.reserved_bytes < 1.5 * cache.occupied_bytes


def test_a_window_keeps_only_its_tokens():
    patched, cache = pair("mistral")[1], NestedCache()
    step(patched, cache, prompts((2, 900)))
    reserved = cache.reserved_bytes
    for _ in range(100):
        step(patched, cache, [[9]] * 2)
    assert cache.occupied_bytes == 2 * (tiny.WINDOW - 1) * TOKEN_BYTES
    assert cache.reserved_bytes == reserved < 80 * TOKEN_BYTES
    with pytest.raises(ValueError, match="activate_past_recording"):
        cache.crop(-1)


@pytest.mark.parametrize("embedded", [False, True])
@pytest.mark.parametrize("settings", [{"num_beams": 4}, {"do_sample": True, "num_return_sequences": 4}])
def test_beams_and_samples_share_their_prompt(settings, embedded):
    patched, cache, ids = pair("llama")[1], NestedCache(), nested_tensor(prompts((50, 90)))
    inputs = {"inputs_embeds": patched.get_input_embeddings()(ids)} if embedded else {"input_ids": ids}
    patched.generate(**inputs, **settings, max_new_tokens=4, **{CACHE: cache})
    assert 140 * TOKEN_BYTES < cache.occupied_bytes <= (140 + 8 * 3) * TOKEN_BYTES
    before = [pool.keys.data_ptr() for _, pool in cache.pools], [pool.keys._version for _, pool in cache.pools]
    cache.reorder_cache(torch.tensor([1, 1, 0, 3, 4, 4, 4, 4]))
    assert before == (
        [pool.keys.data_ptr() for _, pool in cache.pools],
        [pool.keys._version for _, pool in cache.pools],
    )


def test_finished_sequences_make_room_and_nothing_outlives_the_call(monkeypatch):
    patched, rows, stores = pair("llama")[1], prompts((200, 200, 200, 3)), []
    patched.generate(nested_tensor(rows), max_new_tokens=1)
    resize = Store._resize
    monkeypatch.setattr(
        Store, "_resize", lambda store, *args: (stores.append(weakref.ref(store)), resize(store, *args))
    )

    def allowed(index, ids):
        return ENDS[:1] if index < 3 else [9]

    gc.disable()
    try:
        sequences = patched.generate(nested_tensor(rows), max_new_tokens=400, prefix_allowed_tokens_fn=allowed)
        assert len(stores) == 1 and stores[0]() is None
    finally:
        gc.enable()
    assert sequences.lengths().tolist() == [201, 201, 201, 403]


def test_a_failed_step_leaves_the_cache_as_it_was():
    stock, patched = pair("qwen2")
    cache, rows = NestedCache(), prompts((9, 6))
    step(patched, cache, [row[:-1] for row in rows])
    hook = patched.model.layers[1].register_forward_hook(tiny.written_in("torch.failing", lambda *args: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        step(patched, cache, prompts((300, 2)))
    hook.remove()
    for ours, row in zip(step(patched, cache, [row[-1:] for row in rows]).logits, rows):
        assert_close(ours, stock(row[None]).logits[0, -1:])


def test_a_hook_sees_one_sequence_at_a_time():
    stock, patched = pair("llama")
    patched.model.layers[0].register_forward_hook(lambda *args: None)
    shapes, rows = [], prompts((3, 5))
    step(patched, NestedCache(), rows)
    patched.model.norm.register_forward_hook(lambda module, args, hidden: shapes.append(hidden.shape[:2]))
    logits = step(patched, NestedCache(), rows).logits
    assert shapes == [(1, 3), (1, 5)]
    assert_close(logits[1], stock(rows[1][None]).logits[0])


def test_misuse_is_named():
    stock, patched = pair("llama")
    cache, rows = NestedCache(), prompts((3, 5))
    with pytest.raises(TypeError, match="patch_model"):
        stock.generate(**padded(rows), **{CACHE: cache})
    step(patched, cache, rows)
    with pytest.raises(ValueError, match="holds 2 sequences, and this batch has 1"):
        step(patched, cache, [[9]])
    with pytest.raises(ValueError, match="cannot take labels"):
        step(patched, cache, rows, labels=nested_tensor(rows))
    with pytest.raises(ValueError, match="minus the number"):
        cache.crop(2)
    with pytest.raises(ValueError, match="cannot use a NestedCache"):
        step(patch_model(tiny.build("bert")), NestedCache(), rows)
    assert cache.lengths.tolist() == [3, 5]
