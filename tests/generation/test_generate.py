"""`generate()` of a patched model, against stock's."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import PromptTuningConfig, get_peft_model
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import (
    DynamicCache,
    LogitsProcessor,
    PreTrainedTokenizerFast,
    StoppingCriteria,
    TextIteratorStreamer,
    pipeline,
)

from hf_nested import NestedCache, NestedTensor, nested_tensor, patch_model, unpatch_model
from hf_nested.compat import CACHE
from hf_nested.generation.forward import CHUNK_TOKENS
from tests import tiny
from tests.generation.common import ENDS, alone, cache_in, padded, pair, prompts
from tests.tiny import assert_close

SETTINGS = {"max_new_tokens": 10, "eos_token_id": ENDS}
SEARCHES = {
    "greedy": {},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "early beams": {"num_beams": 2, "early_stopping": True},
    "sampling": {"do_sample": True, "top_p": 0.9, "temperature": 1.5, "num_return_sequences": 2},
    "beam sampling": {"do_sample": True, "num_beams": 2},
}


@pytest.fixture
def tokenizer():
    names = ["abcdef", *(f"w{index}" for index in range(1, tiny.VOCAB))]  # stop strings need the first
    words = Tokenizer(WordLevel({name: index for index, name in enumerate(names)}, unk_token="abcdef"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    names = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w1", eos_token="w3", padding_side="left", model_input_names=names
    )


def seeded(model, **arguments):
    torch.manual_seed(1)
    return model.generate(**arguments)


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("model_type", tiny.DECODERS)
def test_padded_prompts_get_what_stock_gives_the_left_padded_batch(model_type, search):
    stock, patched = pair(model_type)
    rows, settings = prompts(), SETTINGS | SEARCHES[search]
    expected = seeded(stock, **padded(rows), **settings)
    outputs = seeded(patched, **padded(rows), **settings, return_dict_in_generate=True)
    assert isinstance(cache_in(outputs), NestedCache)
    assert torch.equal(outputs.sequences, expected)

    right = padded(rows, "right")
    expected[:, :12] = right["input_ids"].repeat_interleave(len(expected) // len(rows), 0)
    assert torch.equal(seeded(patched, **right, **settings), expected)
    assert torch.equal(seeded(patched, input_ids=right["input_ids"], **settings), expected)


class Counting(LogitsProcessor):
    """Depends on the length, on the first token, and on state of its own."""

    calls = 0

    def __call__(self, input_ids, scores):
        self.calls += 1
        return scores.scatter_add(1, (input_ids[:, :1] + input_ids.shape[1] * self.calls) % tiny.VOCAB, scores.abs())


class Summing(StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return (input_ids.sum(1) + input_ids.shape[1]) % 7 == 0


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"repetition_penalty": 3.0, "pad_token_id": 20},
        {"no_repeat_ngram_size": 1, "pad_token_id": 3},
        {"encoder_repetition_penalty": 3.0, "encoder_no_repeat_ngram_size": 2},
        {"min_length": 9},
        {"min_new_tokens": 4, "begin_suppress_tokens": list(range(30)), "exponential_decay_length_penalty": (2, 1.5)},
        {"max_new_tokens": None, "max_length": 15, "forced_eos_token_id": 3, "forced_bos_token_id": 9},
        {"max_new_tokens": None, "max_length": 15, "early_stopping": "never", "length_penalty": 2.0},
        {"max_new_tokens": None, "max_length": 14, "eos_token_id": []},
        {"bad_words_ids": [[token, token + 1] for token in range(1, 60)]},
        {"logits_processor": Counting},
        {"stopping_criteria": [Summing()]},
        {"cache_implementation": "static", "no_repeat_ngram_size": 1},
        {"use_cache": False},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_nested_prompts_get_what_they_get_alone(settings, beams):
    stock, patched = pair("qwen2")
    rows, settings = prompts(), SETTINGS | {"num_beams": beams} | settings
    if settings["eos_token_id"] == []:
        settings["eos_token_id"] = stock.generation_config.eos_token_id = patched.generation_config.eos_token_id = None

    def fresh():
        return settings | ({"logits_processor": [Counting()]} if "logits_processor" in settings else {})

    sequences = patched.generate(nested_tensor(rows), **fresh())
    assert isinstance(sequences, NestedTensor)
    assert sequences.tolist() == [sequence for row in rows for sequence in alone(stock, [row], **fresh())]


@pytest.mark.parametrize("beams", [1, 2])
def test_prefix_constraints_know_their_prompt(beams):
    stock, patched = pair("llama")
    rows, settings = prompts(), SETTINGS | {"num_beams": beams}

    def allowed(index, ids):
        assert torch.equal(ids[: len(rows[index])], rows[index])
        return list(range(10 + index, tiny.VOCAB, len(ids) + 1))

    for index, ours in enumerate(patched.generate(nested_tensor(rows), prefix_allowed_tokens_fn=allowed, **settings)):
        own = {"prefix_allowed_tokens_fn": lambda _, ids, index=index: allowed(index, ids)}
        assert [ours.tolist()] == alone(stock, [rows[index]], **settings, **own)


@pytest.mark.parametrize("beams", [1, 2])
def test_embeddings_as_prompts(beams):
    stock, patched = pair("llama")
    rows, settings = prompts(), SETTINGS | {"num_beams": beams}
    batch, embed = padded(rows), stock.get_input_embeddings()
    batch["inputs_embeds"] = embed(batch.pop("input_ids"))
    assert torch.equal(patched.generate(**batch, **settings), stock.generate(**batch, **settings))
    sequences = patched.generate(inputs_embeds=embed(nested_tensor(rows)), **settings)
    assert sequences.tolist() == [whole[len(row) :] for whole, row in zip(alone(stock, rows, **settings), rows)]


@pytest.mark.parametrize("model_type", ["mistral", "gpt2"])
def test_scores_and_hidden_states(model_type, monkeypatch):
    monkeypatch.setitem(CHUNK_TOKENS, "cpu", 5)
    stock, patched = pair(model_type)
    rows = prompts()
    rows[4][:5] = rows[2][:5]
    batch = padded(rows) | SETTINGS | dict.fromkeys(("output_scores", "output_logits", "output_hidden_states"), True)
    ours, theirs = (model.generate(**batch, return_dict_in_generate=True) for model in (patched, stock))
    assert torch.equal(ours.sequences, theirs.sequences) and len(ours.scores) == len(theirs.scores)
    running = torch.ones(len(rows), dtype=torch.bool)
    for step, tokens in enumerate(theirs.sequences[:, 12:].T):
        assert_close(ours.scores[step][running], theirs.scores[step][running])
        assert ours.logits[step].isfinite().all()
        real = running if step else batch["attention_mask"].bool()
        assert_close(torch.stack(ours.hidden_states[step])[:, real], torch.stack(theirs.hidden_states[step])[:, real])
        running &= ~torch.isin(tokens, torch.tensor(ENDS))
    assert not running.all()


@pytest.mark.parametrize("beams", [1, 3])
def test_only_real_and_running_tokens_are_computed(beams):
    patched, rows = pair("llama")[1], prompts()
    patched.generate(**padded(rows), max_new_tokens=1)
    counts = []

    def count(module, args):
        counts.append(args[0].numel())

    patched.get_input_embeddings().register_forward_pre_hook(tiny.written_in("torch.counting", count))
    settings = SETTINGS | {"num_beams": beams, "early_stopping": True}
    settings["prefix_allowed_tokens_fn"] = lambda index, ids: ENDS if len(ids) > 8 else list(range(9, tiny.VOCAB))
    sequences = patched.generate(nested_tensor(rows), **settings)
    assert counts[0] == sum(map(len, rows))
    assert counts[1:] == sorted(counts[1:], reverse=True) and counts[-1] < len(rows) * beams
    assert beams > 1 or sum(counts) == sequences.numel() - len(rows)


@pytest.mark.parametrize(
    ("model_type", "kind"),
    [
        *(("llama", kind) for kind in ("assistant", "sampling assistant", "lookup", "early exit")),
        *(("gemma2", kind) for kind in ("assistant", "lookup")),
    ],
)
def test_assisted_decoding(model_type, kind):
    stock, patched = pair(model_type)
    helpers = pair(model_type)
    for helper in helpers:
        helper.load_state_dict({name: x * (1 + 0.1 * x.sin()) for name, x in stock.state_dict().items()})
        helper.generation_config.assistant_confidence_threshold = 0.0
        helper.generation_config.num_assistant_tokens = 5
    settings = {"input_ids": torch.cat(prompts([5]) * 3)[None], "max_new_tokens": 24, "min_new_tokens": 20}
    settings["do_sample"] = kind.startswith("sampling")
    extra = {"lookup": {"prompt_lookup_num_tokens": 3}, "early exit": {"assistant_early_exit": 1}}.get(kind)
    ours = seeded(patched, **settings, **extra or {"assistant_model": helpers[1]}, return_dict_in_generate=True)
    theirs = seeded(stock, **settings, **{"assistant_model": helpers[0]} if settings["do_sample"] else {})
    assert isinstance(cache_in(ours), NestedCache) and torch.equal(ours.sequences, theirs)


def test_text(tokenizer):
    stock, patched = pair("llama")
    rows = prompts()
    texts = tokenizer.batch_decode(rows)
    stop = tokenizer.decode(alone(stock, rows[:1], max_new_tokens=3)[0][-1:])
    settings = {"max_new_tokens": 8, "stop_strings": [stop], "tokenizer": tokenizer}
    assert torch.equal(patched.generate(**padded(rows), **settings), stock.generate(**padded(rows), **settings))
    expected = tokenizer.batch_decode(alone(stock, rows, **settings))
    assert tokenizer.batch_decode(patched.generate(nested_tensor(rows), **settings)) == expected

    streamer = TextIteratorStreamer(tokenizer)
    patched.generate(nested_tensor(rows[:1]), streamer=streamer, **settings)
    assert "".join(streamer) == expected[0]

    ours, theirs = (pipeline("text-generation", model, tokenizer=tokenizer, device="cpu") for model in (patched, stock))
    options = {"batch_size": 4, "do_sample": False, "max_new_tokens": 6}
    assert ours(texts, **options) == theirs(texts, **options)


@pytest.mark.parametrize("form", ["nested", "padded", "holes"])
@pytest.mark.parametrize("model_type", ["mistral", "gpt2"])
def test_a_conversation_continues_from_its_cache(model_type, form):
    stock, patched = pair(model_type)
    cache, rows = NestedCache(), prompts()
    first = patched.generate(nested_tensor(rows), **SETTINGS, **{CACHE: cache})
    assert cache.lengths.tolist() == [len(sequence) - 1 for sequence in first]
    replies = prompts((2, 11, 1, 3, 4, 1))
    rows = [torch.cat(parts) for parts in zip(first, replies)]
    batch = {"input_ids": nested_tensor(rows)} if form == "nested" else padded(rows)
    if form == "holes":
        batch = {name: torch.cat([x, padded(replies)[name]], 1) for name, x in padded(list(first), "right").items()}
    second = patched.generate(**batch, **SETTINGS, **{CACHE: cache})
    for ours, theirs, row in zip(second, alone(stock, rows, **SETTINGS), rows):
        start = len(row) if form == "nested" else batch["input_ids"].shape[1]
        assert ours[start:].tolist()[: len(theirs) - len(row)] == theirs[len(row) :]
    with pytest.raises(ValueError, match="at least one new token"):
        patched.generate(nested_tensor(prompts()), **SETTINGS, **{CACHE: cache})


def test_a_stored_prompt_serves_many_continuations():
    stock, patched = pair("llama")
    cache, (row,) = NestedCache(), prompts([9])
    patched(row[None, :6], **{CACHE: cache})
    for settings in (SETTINGS, SETTINGS | {"num_beams": 3}):
        sequences = patched.generate(row[None], **settings, **{CACHE: copy.deepcopy(cache)})
        assert torch.equal(sequences, stock.generate(row[None], **settings))


@pytest.mark.parametrize("route", ["own cache", "static", "attentions", "hook", "holes", "dropout", "long rope"])
def test_calls_that_need_a_stock_cache(route):
    rope = {
        "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0},
        "max_position_embeddings": 14,
    }
    overrides = {"long rope": rope, "dropout": {"attention_dropout": 0.5}}.get(route, {})
    models, rows = pair("mistral", attention="eager", **overrides), prompts()
    results = []
    for model in models:
        batch = padded(rows, "right" if route == "static" and model is models[1] else "left")
        batch |= {
            "own cache": {CACHE: DynamicCache(config=model.config)},
            "static": {"cache_implementation": "static"},
            "attentions": {"output_attentions": True},
        }.get(route, {})
        if route == "hook":
            model.model.layers[0].register_forward_hook(lambda module, args, hidden: hidden + hidden[:, -1:])
        if route == "holes":
            batch["attention_mask"][:, -3] = 0
        outputs = seeded(model.train(route == "dropout"), **batch, **SETTINGS, return_dict_in_generate=True)
        assert not isinstance(cache_in(outputs), NestedCache)
        results.append(outputs.sequences[:, 12:])
    assert route == "dropout" or torch.equal(*results)


def test_a_failed_call_leaves_the_model_usable():
    stock, patched = pair("llama")
    batch, attributes = padded(prompts()) | SETTINGS, dict(vars(patched))

    def interrupt(ids, scores):
        if ids.shape[1] > 14:
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        patched.generate(**batch, logits_processor=[interrupt])
    assert vars(patched) == attributes
    assert torch.equal(patched.generate(**batch), stock.generate(**batch))


def test_threads_copies_and_unpatching():
    stock, patched = pair("llama")
    batches = [padded(prompts()) | SETTINGS for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for ours, batch in zip(pool.map(lambda batch: patched.generate(**batch), batches), batches):
            assert torch.equal(ours, stock.generate(**batch))
    copies = [copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))]
    torch.nn.init.zeros_(patched.lm_head.weight)
    for model in copies:
        assert torch.equal(model.generate(**batches[0]), stock.generate(**batches[0]))
    assert "generate" not in vars(unpatch_model(patched))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": nested_tensor([[5], []])}, "one token or more"),
        ({"input_ids": nested_tensor([[5], [6, 7]]), "attention_mask": torch.ones(2, 2)}, "without an attention_mask"),
        ({"input_ids": nested_tensor([[5], [6, 7, 8]]), "max_length": 3}, "max_length"),
    ],
)
def test_bad_prompts(arguments, message):
    with pytest.raises(ValueError, match=message):
        pair("llama")[1].generate(**arguments)


def test_the_least_length_counts_each_prompts_embeddings():
    stock, patched = pair("llama")
    rows, embed = prompts(), stock.get_input_embeddings()
    settings = SETTINGS | {"min_length": 10, "eos_token_id": list(range(3, 40))}
    expected = [stock.generate(inputs_embeds=embed(row)[None], **settings)[0].tolist() for row in rows]
    assert patched.generate(inputs_embeds=embed(nested_tensor(rows)), **settings).tolist() == expected


@pytest.mark.parametrize("code", ["hook", "prompt tuning"])
def test_code_that_would_notice_padding_sees_none(code):
    stock, rows = pair("llama")[0], prompts()
    if code == "hook":
        stock.model.layers[0].register_forward_hook(lambda module, args, hidden: hidden + hidden.mean(1, True))
    else:
        stock = get_peft_model(stock, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()

    def generated(model, ids):
        return model.generate(input_ids=ids, logits_processor=[Counting()], **SETTINGS).tolist()

    expected = [generated(stock, row[None])[0] for row in rows]
    assert generated(patch_model(stock), nested_tensor(rows)) == expected


def test_a_compiled_forward():
    stock, patched = pair("llama", num_hidden_layers=1)
    patched.forward = torch.compile(patched.forward, backend="eager")
    batch = padded(prompts()) | {"max_new_tokens": 1}
    for cache in (None, NestedCache()):
        assert torch.equal(patched.generate(**batch, **{CACHE: cache}), stock.generate(**batch))
