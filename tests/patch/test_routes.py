"""Whatever cannot run unpadded exactly runs the stock way."""

import copy
import functools
import logging

import pytest
import torch
from torch import nn
from transformers import (
    AttentionInterface,
    BertModel,
    BertPreTrainedModel,
    DynamicCache,
    LlamaForCausalLM,
)
from transformers.masking_utils import create_causal_mask

from hf_nested import nested_tensor, patch_model, patch_report
from hf_nested.compat import cache_of
from hf_nested.kernels import cpu
from tests import tiny
from tests.tiny import assert_close


def assert_runs_as_stock(stock, patched, batch):
    """Bit for bit, at masked positions too."""
    ours, theirs = patched(**batch), stock(**batch)
    names = [name for name, value in theirs.items() if isinstance(value, torch.Tensor)]
    torch.testing.assert_close([ours[name] for name in names], [theirs[name] for name in names], rtol=0, atol=0)


def changed(batch, name, index, value):
    batch[name][index] = value
    return batch


CALLS = {
    "labels on padding": ("llama", "LM", "right", lambda b: b | {"labels": b["input_ids"]}),
    "a first label predicted from padding": ("llama", "LM", "left", lambda b: b),
    "token labels on padding": ("bert", "TokenClassification", "right", lambda b: changed(b, "labels", (1, -1), 0)),
    "query expansion": ("bert", "", "right", lambda b: changed(b, "input_ids", (1, -1), 9)),
    "a hole": ("mistral", "LM", "right", lambda b: changed(b, "attention_mask", (2, 3), 0)),
    "an empty row": ("bert", "", "right", lambda b: changed(b, "attention_mask", 1, 0)),
    "one type for each row": ("bert", "", "right", lambda b: b | {"token_type_ids": torch.ones(6, 1).long()}),
    "no mask": ("llama", "", "right", lambda b: {"input_ids": b["input_ids"]}),
    "a mask of ones": ("roberta", "", "right", lambda b: changed(b, "attention_mask", ..., 1)),
    "a 4D mask": ("llama", "", "right", lambda b: b | {"attention_mask": torch.ones(6, 1, 12, 12).tril().bool()}),
    "pooled padding": ("llama", "SequenceClassification", "right", lambda b: changed(b, "input_ids", (1, -1), 9)),
    "kept logits on padding": ("llama", "LM", "right", lambda b: b | {"labels": None, "logits_to_keep": 1}),
}


@pytest.mark.parametrize("case", CALLS)
def test_padded_calls_that_keep_their_padding(case, monkeypatch):
    if case in ("no mask", "a mask of ones"):  # our kernel would take these, and round differently
        monkeypatch.setattr(cpu, "compiled_kernels", lambda: None)
    model_type, head, side, change = CALLS[case]
    stock, patched = tiny.pair(model_type, head)
    assert_runs_as_stock(stock, patched, change(tiny.padded(tiny.examples(stock), side)))


def test_a_mask_that_the_caller_prepared():
    stock, patched = tiny.pair("llama")
    batch = tiny.padded(tiny.examples(stock))
    mask = create_causal_mask(patched.config, torch.empty(6, 12, 32), batch["attention_mask"], None)
    assert_runs_as_stock(stock, patched, batch | {"attention_mask": mask})


def test_the_reason_is_logged(caplog):
    patched = tiny.pair("llama", "LM")[1]
    batch = tiny.padded(tiny.examples(patched))
    with caplog.at_level(logging.INFO, "hf_nested"):
        patched(**batch | {"labels": batch["input_ids"]})
    assert "the loss reads padding" in caplog.text


def test_cross_attention_to_a_dense_memory():
    stock, patched = tiny.pair("gpt2", add_cross_attention=True)
    rows, memory = tiny.examples(stock), torch.randn(6, 3, 32)
    batch = tiny.padded(rows) | {"encoder_hidden_states": memory}
    assert_close(*(model(**batch)[0][batch["attention_mask"].bool()] for model in (patched, stock)))
    hidden = patched(**tiny.nested(rows), encoder_hidden_states=memory).last_hidden_state
    assert_close(hidden[3], stock(rows[3]["input_ids"][None], encoder_hidden_states=memory[3:4])[0][0])


@pytest.mark.parametrize("model_type", ["llama", "bert", "modernbert"])
def test_a_mask_of_segment_numbers_and_padding_on_both_sides(model_type):
    stock, patched = tiny.pair(model_type, "TokenClassification")
    mask = torch.tensor([[1, 1, 2, 2, 2, 0, 0], [0, 0, 1, 2, 3, 3, 0], [0, 1, 1, 1, 1, 1, 1]])
    ids = torch.randint(4, tiny.VOCAB, mask.shape).masked_fill(mask == 0, tiny.PAD)
    with tiny.Watch() as watch:
        logits = patched(ids, attention_mask=mask).logits
    assert watch.rows == {15}
    assert_close(logits[mask > 0], stock(ids, attention_mask=mask).logits[mask > 0])


def test_a_nested_mask_with_a_hole():
    stock, patched = tiny.pair("mistral", "LM")
    rows = [
        {"input_ids": [5, 6, 7, 8, 9, 1], "attention_mask": [1, 0, 1, 1, 1, 0]},
        {"input_ids": [9], "attention_mask": [1]},
    ]
    expected = stock(**{name: torch.tensor([values]) for name, values in rows[0].items()}).logits[0, :5]
    assert_close(patched(**tiny.nested(rows)).logits[0], expected)


@pytest.mark.parametrize("model_type", ["llama", "bert"])
def test_output_attentions(model_type):
    stock, patched = tiny.pair(model_type, attention="eager")
    rows = tiny.examples(stock)
    batch = tiny.padded(rows) | {"output_attentions": True}
    expected = stock(**batch).attentions
    torch.testing.assert_close(patched(**batch).attentions, expected, rtol=0, atol=0)
    maps = patched(**tiny.nested(rows), output_attentions=True).attentions
    assert_close(maps[1][0], expected[1][0, :, :7, :7])


def steer(module, args, output):
    output = output.clone()
    output[:, -1] += 1
    return output


def smoothed(forward):
    return functools.wraps(forward)(lambda hidden: forward(hidden.cumsum(1)))


class Smooth(nn.Module):
    def forward(self, hidden):
        return hidden + hidden.cumsum(1)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model.layers[0].register_forward_hook(steer),
        lambda model: model.model.layers[0].mlp.register_forward_hook(steer),
        lambda model: setattr(model.model.layers[0], "mlp", Smooth()),
        lambda model: setattr(model.model.layers[0].mlp, "forward", Smooth().forward),
        lambda model: setattr(mlp := model.model.layers[0].mlp, "forward", smoothed(mlp.forward)),
        lambda model: model.model.layers.__setitem__(1, tiny.build("llama").layers[1]),
    ],
    ids=["layer hook", "inner hook", "unknown layer", "own forward", "wrapped forward", "new layer"],
)
def test_code_that_the_user_adds_sees_batch_by_length(change):
    stock, patched = tiny.pair("llama", "LM")
    for model in (stock, patched):
        torch.manual_seed(1)
        change(model)
    rows = tiny.examples(stock)
    assert_runs_as_stock(stock, patched, tiny.padded(rows))
    for member, row in zip(patched(**tiny.nested(rows)).logits, rows):
        assert_close(member, stock(row["input_ids"][None]).logits[0])


def test_an_attention_function_of_the_users_own():
    AttentionInterface.register(
        "averaging", lambda module, q, k, v, mask, **kwargs: (q.cumsum(2).transpose(1, 2), None)
    )
    stock, patched = tiny.pair("llama")
    for model in (stock, patched):
        model.set_attn_implementation("averaging")
    rows = tiny.examples(stock)
    assert_runs_as_stock(stock, patched, tiny.padded(rows))
    assert_close(patched(**tiny.nested(rows))[0][3], stock(rows[3]["input_ids"][None])[0][0])


class MeanForSequenceClassification(BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.bert = BertModel(config)
        self.post_init()

    def forward(self, input_ids, attention_mask=None, mean=False):
        hidden = self.bert(input_ids, attention_mask)[0]
        return {"mean": hidden.mean(1) if mean else hidden[:, 0]}


def test_a_head_of_the_users_own_may_read_padding():
    stock = MeanForSequenceClassification(tiny.build("bert").config).eval()
    patched, rows = patch_model(copy.deepcopy(stock)), tiny.examples(tiny.build("bert"))
    assert_runs_as_stock(stock, patched, tiny.padded(rows) | {"mean": True})
    expected = stock(rows[0]["input_ids"][None], mean=True)["mean"][0]
    assert_close(patched(**tiny.nested(rows), mean=True)["mean"][0], expected)


class HidingForCausalLM(LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, hidden_token=None):
        if hidden_token is not None:
            attention_mask = attention_mask * (input_ids != hidden_token)
        return super().forward(input_ids, attention_mask)


def test_a_language_model_of_the_users_own_may_change_the_mask():
    stock = tiny.build("llama", "LM")
    stock.__class__ = HidingForCausalLM
    patched, batch = patch_model(copy.deepcopy(stock)), tiny.padded(tiny.examples(stock))
    ids, mask = batch["input_ids"], batch["attention_mask"]
    for token in (None, int(ids[2, 3])):
        assert_close(*(model(ids, mask, token).logits[mask.bool()] for model in (patched, stock)))
    assert patch_report(patched).padding_avoided


def test_a_loss_function_of_the_users_own_may_count_padding():
    stock, patched = tiny.pair("llama", "LM")
    stock.loss_function = patched.loss_function = lambda logits, **kwargs: logits.logsumexp(-1).mean()
    assert_runs_as_stock(stock, patched, tiny.padded(tiny.examples(stock)))


def test_a_class_whose_forward_is_replaced_later(monkeypatch):
    stock, patched = tiny.pair("llama", "LM")
    batch, kind = tiny.padded(tiny.examples(stock)), type(stock.model.layers[0].mlp)
    patched(**batch)
    monkeypatch.setattr(kind, "forward", functools.wraps(kind.forward)(lambda self, hidden: hidden.cumsum(1)))
    assert_runs_as_stock(stock, patched, batch)


def test_torch_func_and_export_get_the_stock_code():
    stock, patched = tiny.pair("bert", "SequenceClassification")
    batch = tiny.padded(tiny.examples(stock))

    def gradients(model):
        loss = lambda weights: torch.func.functional_call(model, weights, kwargs=batch).loss  # noqa: E731
        return torch.func.grad(loss)(dict(model.named_parameters()))

    assert_close(gradients(patched), gradients(stock))
    assert_close(torch.export.export(patched, (), batch).module()(**batch).logits, stock(**batch).logits)


def test_a_configuration_that_asks_for_attentions_can_be_saved(tmp_path):
    stock, patched = tiny.pair("bert", attention="eager", output_attentions=True)
    assert_runs_as_stock(stock, patched, tiny.padded(tiny.examples(stock)))
    patched.save_pretrained(tmp_path)
    assert BertModel.from_pretrained(tmp_path).config.output_attentions


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("head", ["", "LM", "SequenceClassification"])
@pytest.mark.parametrize("model_type", tiny.CONFIGS)
def test_an_unpatched_model_is_right_or_names_patch_model(model_type, head, attention):
    stock = tiny.build(model_type, head, "eager" if model_type == "gemma2" else attention, use_cache=head == "LM")
    ids = [row["input_ids"] for row in tiny.examples(stock)]
    try:
        outputs = stock(nested_tensor(ids))[0]
    except Exception as error:
        assert "patch_model" in str(error)
    else:
        for member, tokens in zip(outputs, ids):
            assert_close(member, stock(tokens[None])[0][0])


def test_the_cache_of_an_unpadded_batch_continues_in_the_stock_model():
    stock, patched = tiny.pair("gemma3_text", "LM")
    batch = tiny.padded(tiny.examples(stock), "left") | {"labels": None}
    mask = nn.functional.pad(batch["attention_mask"], (0, 1), value=1)
    caches = [cache_of(model(**batch)) for model in (patched, stock)]
    assert_close(*(stock(torch.full((6, 1), 9), mask, past_key_values=cache).logits for cache in caches))


def test_bad_nested_calls_name_the_cause():
    patched = tiny.pair("llama", "LM")[1]
    ids = nested_tensor([[5, 6, 7], [8, 9]])
    with pytest.raises(ValueError, match=r"labels is .*\(2,\), \(3,\).*tokens are"):
        patched(ids, labels=nested_tensor([[5, 6], [7, 8, 9]]))
    with pytest.raises(ValueError, match="labels is nested, but the tokens are not"):
        patched(ids.tensor, labels=ids)
    with pytest.raises(ValueError, match="stock cache"):
        patched(ids, past_key_values=DynamicCache())
    with pytest.raises(ValueError, match=r"dense=\['labels'\]"):
        tiny.pair("bert", "SequenceClassification")[1](ids, labels=nested_tensor([[0, 1, 0], [1, 1, 0]]))
