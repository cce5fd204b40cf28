"""One architecture of each kind. `python -m benchmarks.sweep` runs them all."""

import copy

import pytest
import torch

from benchmarks.sweep.architectures import build
from benchmarks.sweep.outcomes import examine
from hf_nested import NestedCollator, NestedTensor, nested_tensor, patch_model, patch_report
from hf_nested.bench import parity
from tests import tiny
from tests.tiny import assert_close

pytestmark = pytest.mark.usefixtures("torch_matmul")

KINDS = {
    "packed": (
        *("t5", "mt5", "bart", "marian", "m2m_100", "mbart", "t5gemma"),  # encoder-decoders
        *("mixtral", "gpt_oss", "llama4_text", "deepseek_v3", "albert", "axk2", "moshi"),
        *("bart:BartForSequenceClassification", "t5:T5ForQuestionAnswering", "opt", "gemma3"),
    ),
    "hybrid": ("qwen3_next", "qwen3_5_text", "jamba", "lfm2", "nemotron_h", "mamba2", "switch_transformers"),
    "grouped": ("mpnet", "deberta-v2", "bloom", "xlnet", "trocr", "xlstm"),
    "alone": ("fnet", "convbert", "big_bird", "nllb-moe", "perceiver"),
}


def pair(*names):
    stock = build(*names)
    return stock, patch_model(copy.deepcopy(stock))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind, names in KINDS.items() for name in names])
def test_forward_gradients_and_generation(kind, name):
    outcome = examine(*name.split(":"))
    assert (outcome.kind, outcome.faults) == (kind, [])
    assert "nested" in outcome.errors and ("right" in outcome.errors or kind == "alone")
    assert outcome.work < (1.02 if kind == "packed" else 1.3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "name", "settings"),
    [
        ("packed grouped", "falcon", {"alibi": True}),
        ("packed", "gemma3_text", {"use_bidirectional_attention": True}),
        ("packed", "gemma4_text", {"num_kv_shared_layers": 4}),
        ("packed", "llama4_text", {"attn_scale": 2.0}),
        ("packed", "gemma3:Gemma3ForSequenceClassification", {}),
        ("grouped", "deberta-v2", {"conv_kernel_size": 3}),
    ],
)
def test_options_that_change_how_a_model_runs(kind, name, settings):
    outcome = examine(*name.split(":"), **settings)
    assert outcome.kind in kind.split() and not outcome.faults


@pytest.mark.parametrize("model_type", ["t5", "bart", "marian", "mbart"])
def test_targets_come_from_the_labels_and_nothing_is_padded(model_type):
    stock, patched = pair(model_type)
    rows = [{name: row[name] for name in ("input_ids", "labels")} for row in parity.examples(stock)]
    batch = NestedCollator()(rows)
    with tiny.Watch() as watch:
        outputs = patched(**batch, output_hidden_states=True)
    assert watch.rows - {stock.config.vocab_size} == {batch["input_ids"].numel(), batch["labels"].numel()}
    for index, row in enumerate(rows):
        alone = stock(**{name: x[None] for name, x in row.items()}, output_hidden_states=True)
        for name in ("logits", "encoder_last_hidden_state"):
            assert_close(outputs[name][index], alone[name][0])
        assert_close(outputs.decoder_hidden_states[1][index], alone.decoder_hidden_states[1][0])
    expected = stock(batch["input_ids"].tensor, batch["input_ids"].mask, labels=batch["labels"].tensor).loss
    assert_close(tiny.gradients(patched, outputs.loss), tiny.gradients(stock, expected))


@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_encoder_and_decoder_run_by_themselves(model_type):
    stock, patched = pair(model_type)
    sources, targets = nested_tensor([[5, 6, 7, 8, 9], [10, 11]]), nested_tensor([[12], [13, 14, 15]])
    encoded = patched.get_encoder()(input_ids=sources)
    decoded = patched.get_decoder()(input_ids=targets, encoder_hidden_states=encoded[0])[0]
    logits = patched(encoder_outputs=encoded, decoder_input_ids=targets).logits
    dense = patched(input_ids=sources, decoder_input_ids=torch.tensor([[12], [13]])).logits
    for index, (source, target) in enumerate(zip(sources, targets)):
        alone = stock(input_ids=source[None], decoder_input_ids=target[None], output_hidden_states=True)
        assert_close(decoded[index], alone.decoder_hidden_states[-1][0])
        assert_close(logits[index], alone.logits[0])
        assert_close(dense[index], alone.logits[0, :1])


@pytest.mark.parametrize("use_cache", [True, False])
def test_layers_that_run_on_the_kept_logits_only(use_cache):
    stock = build("gemma4_text", num_kv_shared_layers=4)
    patched, rows = patch_model(copy.deepcopy(stock)), parity.examples(stock)
    batch = parity.padded(stock, rows, "left") | {"labels": None, "logits_to_keep": 1, "use_cache": use_cache}
    expected = stock(**batch).logits
    assert_close(patched(**batch).logits, expected, 2e-4)
    ids = NestedCollator()(rows)["input_ids"]
    assert_close(patched(ids, logits_to_keep=1).logits[:, -1], expected[:, 0], 2e-4)


def test_no_bias_of_t5_spans_the_packed_row():
    patched = pair("t5")[1]
    rows = [{"input_ids": [5] * 16, "labels": [6] * (8 + index % 8)} for index in range(64)]
    with tiny.Watch() as watch:
        patched(**NestedCollator()(rows)).loss.backward()
    assert watch.largest < 64 * 16 * 64 * 8 // 2


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_next", "switch_transformers"])
def test_the_auxiliary_loss_is_that_of_the_padded_batch(model_type):
    stock, patched = pair(model_type)
    rows = parity.examples(stock)
    try:
        expected = stock(**parity.padded(stock, rows), output_router_logits=True)
    except ValueError:
        pytest.skip("in this version of transformers, the stock model has no working auxiliary loss")
    outputs = patched(**NestedCollator()(rows), output_router_logits=True)
    assert_close(outputs.loss, expected.loss)
    assert_close(tiny.gradients(patched, outputs.loss), tiny.gradients(stock, expected.loss), 1e-4)
    if model_type != "switch_transformers":
        batch = parity.padded(stock, rows)
        real, routed = batch["attention_mask"].bool().flatten(), outputs.router_logits[0]
        assert isinstance(routed, NestedTensor)
        assert_close(routed.values(), expected.router_logits[0][real])
        assert_close(patched(**batch, output_router_logits=True).router_logits[0][real], routed.values())


@pytest.mark.parametrize("model_type", ["qwen3_next", "lfm2", "mpnet", "bloom"])
def test_groups_of_similar_length(model_type, monkeypatch):
    """Tiny models would otherwise run as one group."""
    stock, patched = pair(model_type)
    monkeypatch.setattr("hf_nested.patch.batches.groups.CALL_COST", {"cpu": (3, 0)})
    rows = parity.examples(stock)
    assert parity.nested_batch(stock, patched, rows) < parity.TOLERANCE
    assert parity.padded_batch(stock, patched, rows, "right") < parity.TOLERANCE
    with tiny.Watch() as watch:
        patched(**NestedCollator()(rows))
    assert 19 in watch.rows  # the longest is alone


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("model_type", ["t5", "jamba", "deberta-v2"])
def test_two_checkpointed_passes_before_a_backward_pass(model_type, reentrant):
    stock, patched = pair(model_type)
    for module in patched.modules():
        module.training = not isinstance(module, torch.nn.Dropout) and "Attention" not in type(module).__name__
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    jobs = [parity.examples(stock), parity.examples(stock, (3, 9))]
    expected = tiny.gradients(stock, sum(stock(**parity.padded(stock, rows)).loss for rows in jobs))
    assert_close(tiny.gradients(patched, sum(patched(**NestedCollator()(rows)).loss for rows in jobs)), expected, 1e-4)


@pytest.mark.parametrize("model_type", ["bert", "mpnet", "t5"])
def test_sequences_that_stand_for_a_left_padded_batch(model_type):
    stock, patched = pair(model_type)
    batch = parity.padded(stock, parity.examples(stock), "left")
    ids = NestedTensor.from_tensor_mask(batch["input_ids"], batch["attention_mask"])
    encoders = [model.get_encoder() if model_type == "t5" else model.base_model for model in (stock, patched)]
    hidden = encoders[1](input_ids=ids)[0]
    assert torch.equal(hidden.mask, ids.mask)
    for member, tokens in zip(hidden, ids):
        assert_close(member, encoders[0](input_ids=tokens[None])[0][0])
    assert patch_report(patched).fallbacks == {}
