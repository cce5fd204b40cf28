"""The loss does without logits, and whoever reads them gets the right ones."""

import copy

import pytest
import torch
import torch.nn.functional as F
from accelerate.utils import convert_to_fp32
from torch.nn.attention import SDPBackend, sdpa_kernel

from hf_nested import NestedTensor
from tests import tiny
from tests.tiny import assert_close

VOCAB = 4000
MODELS = ["llama", "gemma2", "gpt2", "bert", "distilbert", "modernbert"]


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr("hf_nested.patch.logits.chunked_loss.CHUNK_ROWS", 8)
    monkeypatch.setattr("hf_nested.patch.logits.chunked_loss.CHUNK_ELEMENTS", {"cpu": 0})


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("model_type", MODELS)
def test_no_tokens_by_vocabulary_tensor_exists(model_type, autocast):
    patched = tiny.pair(model_type, "LM", vocab_size=VOCAB)[1]
    batch = tiny.nested(tiny.examples(patched, (40, 30, 50)))
    with tiny.Watch() as watch:
        with torch.autocast("cpu", enabled=autocast):
            outputs = convert_to_fp32(patched(**batch))
        outputs.loss.backward()
    assert watch.largest <= 32 * VOCAB
    assert isinstance(outputs.logits, NestedTensor)
    assert (outputs.logits.shape, outputs.logits.dtype, outputs.logits.requires_grad) == (
        (3, 50, VOCAB),
        torch.float32,
        True,
    )


def test_only_labelled_positions_are_projected(torch_matmul):
    patched = tiny.pair("llama", "LM", vocab_size=VOCAB)[1]
    rows = [
        {"input_ids": [5] * 30, "labels": [-100] * 27 + [5] * 3},
        {"input_ids": [6] * 9, "labels": [6, 6] + [-100] * 7},
    ]
    with tiny.Watch() as watch:
        patched(**tiny.nested(rows))
    assert watch.rows == {39, 4, VOCAB}  # the layers, the labelled rows, and the head's gradient


@pytest.mark.parametrize("model_type", MODELS)
def test_logits_that_are_read_have_values_and_gradients(model_type):
    stock, patched = tiny.pair(model_type, "LM")
    rows = tiny.examples(stock)

    def objective(model, batch):
        outputs = model(**batch)
        with torch.no_grad():
            outputs.logits.argmax(-1)  # a metric reads them first
        logits, labels = outputs.logits[..., :-1, :].contiguous(), batch["labels"][..., 1:].contiguous()
        return outputs.loss + F.cross_entropy(logits.view(-1, tiny.VOCAB), labels.view(-1), label_smoothing=0.1)

    losses = objective(patched, tiny.nested(rows)), objective(stock, tiny.padded(rows))
    assert_close(*losses)
    assert_close(tiny.gradients(patched, losses[0]), tiny.gradients(stock, losses[1]))


@pytest.mark.parametrize(
    "update",
    [
        lambda model: torch.optim.SGD(model.parameters(), lr=0.1).step(),
        lambda model: torch.optim.AdamW(model.parameters(), fused=True).step(),
        lambda model: model.lm_head.weight.data.mul_(2),
        lambda model: model.bfloat16(),
    ],
)
def test_logits_of_changed_weights_are_refused(update):
    patched = tiny.pair("llama", "LM")[1]
    batch = tiny.nested(tiny.examples(patched))
    early, late = patched(**batch), patched(**batch)
    early.loss.backward()
    kept = early.logits.values().clone()
    update(patched)
    assert torch.equal(early.logits.values(), kept)
    with pytest.raises(RuntimeError, match="weights have changed"):
        late.logits.argmax(-1)


@pytest.mark.parametrize("model_type", ["llama", "bert"])
@pytest.mark.parametrize("extra", [{}, {"num_items_in_batch": torch.tensor(7)}])
def test_a_batch_without_a_labelled_token(model_type, extra):
    stock, patched = tiny.pair(model_type, "LM")
    rows = [row | {"labels": torch.full_like(row["labels"], -100)} for row in tiny.examples(stock)]
    losses = patched(**tiny.nested(rows), **extra).loss, stock(**tiny.padded(rows), **extra).loss
    assert_close(*losses)
    assert_close(tiny.gradients(patched, losses[0]), tiny.gradients(stock, losses[1]))


def test_a_retained_loss_gives_its_gradients_again():
    stock, patched = tiny.pair("llama", "LM")
    rows = tiny.examples(stock)
    loss = patched(**tiny.nested(rows)).loss
    (3 * loss).backward(retain_graph=True)
    assert_close(tiny.gradients(patched, loss), tiny.gradients(stock, stock(**tiny.padded(rows)).loss))


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "bert"])
def test_a_gradient_of_the_gradient(model_type):
    stock, patched = tiny.pair(model_type, "LM")
    rows, results = tiny.examples(stock), []
    for model, batch in ((patched, tiny.nested(rows)), (stock, tiny.padded(rows))):
        with sdpa_kernel(SDPBackend.MATH):
            grads = torch.autograd.grad(model(**batch).loss, list(model.parameters()), create_graph=True)
        results.append(tiny.gradients(model, sum(grad.square().sum() for grad in grads)))
    assert_close(*results, tolerance=2e-4)


def test_no_token_predicts_the_next_sequence():
    patched = tiny.pair("llama", "LM")[1]
    rows = [row | {"labels": row["input_ids"].clone()} for row in tiny.examples(patched)]
    loss = patched(**tiny.nested(rows)).loss
    for row in rows:
        row["labels"][0] = -100
    assert torch.equal(patched(**tiny.nested(rows)).loss, loss)


def test_shift_labels_a_frozen_head_and_a_resized_vocabulary():
    stock, patched = tiny.pair("llama", "LM")
    rows = tiny.examples(stock)
    patched(**tiny.nested(rows))
    for model in (stock, patched):
        torch.manual_seed(1)
        model.resize_token_embeddings(80, mean_resizing=False)
        model.lm_head.requires_grad_(False)
    pairs = ((patched, tiny.nested(rows)), (stock, tiny.padded(rows)))
    losses = [model(**batch, shift_labels=batch["labels"]).loss for model, batch in pairs]
    assert_close(*losses)
    assert_close(tiny.gradients(patched, losses[0]), tiny.gradients(stock, losses[1]))


def test_a_loss_function_of_the_users_own():
    def focal(logits, labels, vocab_size, **kwargs):
        losses = F.cross_entropy(logits.view(-1, vocab_size), labels.view(-1), reduction="none")
        return (losses * (1 - (-losses).exp())).sum()

    stock, patched = tiny.pair("llama", "LM")
    stock.loss_function = patched.loss_function = focal
    rows = tiny.examples(stock)
    assert_close(patched(**tiny.nested(rows)).loss, stock(**tiny.padded(rows)).loss)


def test_a_label_outside_the_vocabulary_fails():
    patched = tiny.pair("llama", "LM")[1]
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        patched(**tiny.nested([{"input_ids": [5, 6], "labels": [5, tiny.VOCAB]}]))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_logits_of_shared_tokens_are_repeated_on_demand(mode):
    stock, patched = tiny.pair("llama", "LM")
    rows = [{"input_ids": [10, 11, 12, 13, *ending]} for ending in ([20], [21, 22, 23], [])]
    ids, expected = tiny.nested(rows)["input_ids"], stock(**tiny.padded(rows)).logits
    with mode():
        logits = patched(ids).logits
    assert_close(logits[ids > 12], expected[ids.tensor > 12])
    assert "_buffer" not in vars(logits)
    assert_close(logits[1], expected[1])
    assert_close(copy.deepcopy(logits).values(), expected[ids.mask])
