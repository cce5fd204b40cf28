"""Every supported model, with every head, against stock."""

import pytest
import torch

from hf_nested import NestedTensor, nested_tensor
from tests import tiny
from tests.tiny import assert_close

HEADS = [
    pytest.param(model_type, cls.__name__, id=cls.__name__)
    for model_type in tiny.CONFIGS
    for cls in tiny.classes(model_type)
]


def tensors(outputs):
    """Every activation in a model's output, by name."""
    found = {name: x for name, x in outputs.items() if isinstance(x, torch.Tensor) and x.dim()}
    return found | {f"hidden {index}": x for index, x in enumerate(outputs.get("hidden_states", ()))}


def weight_of(model, row):
    """How many terms an example adds to the batch's mean loss."""
    labels = row.get("labels")
    if not isinstance(labels, torch.Tensor):
        return 1
    return int((labels[1:] if model.can_generate() else labels).ne(-100).sum())


@pytest.mark.parametrize(("model_type", "head"), HEADS)
def test_nested_sequences_get_what_they_get_alone(model_type, head):
    stock, patched = tiny.pair(model_type, head)
    rows = tiny.examples(stock)
    with tiny.Watch() as watch:
        outputs = patched(**tiny.nested(rows), output_hidden_states=True)
    batch = tiny.nested(rows)["input_ids"]
    assert max(watch.rows) <= max(batch.numel(), tiny.VOCAB)
    alone = [stock(**tiny.padded([row]), output_hidden_states=True) for row in rows]

    for name, actual in tensors(outputs).items():
        expected = [member for output in alone for member in tensors(output)[name]]
        if isinstance(actual, NestedTensor):
            if expected[0].dim() > actual.leaves()[0].dim():  # choices
                expected = [choice for member in expected for choice in member]
            assert len(expected) == len(actual.leaves())
            for ours, theirs in zip(actual.leaves(), expected):
                assert_close(ours, theirs[: len(ours)])
        else:
            assert name in ("logits", "pooler_output", "seq_relationship_logits", "mc_logits")
            assert_close(actual, torch.stack(expected))

    if "loss" not in outputs:
        loss, expected = outputs[0].sin().sum(), sum(output[0].sin().sum() for output in alone)
    elif "PreTraining" in head or "DoubleHeads" in head:  # a sum of two means, or a mean over choices
        loss, expected = outputs.loss, stock(**tiny.padded(rows)).loss
    else:
        weights = [weight_of(stock, row) for row in rows]
        loss = outputs.loss
        expected = sum(output.loss * weight for output, weight in zip(alone, weights) if weight) / sum(weights)
    assert_close(loss, expected)
    assert_close(tiny.gradients(patched, loss), tiny.gradients(stock, expected))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(("model_type", "head"), HEADS)
def test_padded_batches_get_stock_results(model_type, head, side):
    stock, patched = tiny.pair(model_type, head)
    batch = tiny.padded(tiny.examples(stock), side)
    real = batch["attention_mask"].bool()
    if side == "left" and stock.can_generate():  # or the loss reads the padding before each first token
        batch["labels"].scatter_(-1, real.int().argmax(-1, keepdim=True), -100)
    with torch.no_grad(), tiny.Watch() as watch:
        outputs = patched(**batch, output_hidden_states=True)
    expected = stock(**batch, output_hidden_states=True)

    pools_first = model_type in tiny.ENCODERS and (
        getattr(stock.base_model, "pooler", None) is not None or head.endswith(("SequenceClassification", "Choice"))
    )
    pools_first = pools_first and head != "ModernBertForMultipleChoice"  # it looks for the first real token
    keeps_padding = "QuestionAnswering" in head or (side == "left" and pools_first)
    assert (int(real.sum()) in watch.rows) != keeps_padding
    assert keeps_padding or "DoubleHeads" in head or real.numel() not in watch.rows

    assert list(outputs) == list(expected)
    for name, theirs in tensors(expected).items():
        ours = tensors(outputs)[name]
        assert type(ours) is torch.Tensor and ours.shape == theirs.shape and ours.isfinite().all()
        mask = next((m for m in (real, real.flatten(0, -2)) if m.shape == ours.shape[: m.dim()]), ...)
        assert_close(ours[mask], theirs[mask])
    losses = [x.loss if "loss" in x else x[0][real].sin().sum() for x in (patched(**batch), expected)]
    assert_close(*losses)
    assert_close(tiny.gradients(patched, losses[0]), tiny.gradients(stock, losses[1]))


@pytest.mark.parametrize("form", [tiny.padded, tiny.nested])
@pytest.mark.parametrize("model_type", ["llama", "bert"])
def test_gradients_with_respect_to_hidden_states(model_type, form):
    stock, patched = tiny.pair(model_type, "LM")
    rows = tiny.examples(stock)
    rows[2]["input_ids"][:6] = rows[0]["input_ids"][:6]
    real = tiny.padded(rows)["attention_mask"].bool()
    ours, theirs = (model(**x(rows), output_hidden_states=True) for model, x in ((patched, form), (stock, tiny.padded)))
    for actual, expected in zip(*(torch.autograd.grad(x.loss, x.hidden_states) for x in (ours, theirs)), strict=True):
        assert_close(actual[real], expected[real])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("model_type", tiny.CONFIGS)
def test_one_sequence_never_changes_another(model_type, attention):
    if (model_type, attention) == ("gemma2", "sdpa"):
        attention = "eager"
    stock, patched = tiny.pair(model_type, attention=attention)
    members = [torch.randn(length, 32) for length in tiny.LENGTHS]
    before = patched(inputs_embeds=nested_tensor(members)).last_hidden_state
    assert_close(before[2], stock(inputs_embeds=members[2][None]).last_hidden_state[0])
    members[3] = torch.full_like(members[3], torch.nan)
    for use_cache in (True, False):
        after = patched(inputs_embeds=nested_tensor(members), use_cache=use_cache).last_hidden_state
        for index in (0, 1, 2, 4, 5):
            assert torch.equal(after[index], before[index])


@pytest.mark.parametrize("lengths", [(1, 1, 1), (5,), (1,), (6, 6), (3, 0, 2), (0, 4), (150, 2, 131)])
@pytest.mark.parametrize("model_type", ["mistral", "gemma2", "gpt2", "roberta", "modernbert"])
def test_unusual_lengths(model_type, lengths):
    stock, patched = tiny.pair(model_type, "LM")
    ids = [torch.randint(4, tiny.VOCAB, (length,)) for length in lengths]
    logits = patched(nested_tensor(ids)).logits
    assert [len(member) for member in logits] == list(lengths)
    for member, tokens in zip(logits, ids):
        if len(tokens):
            assert_close(member, stock(tokens[None]).logits[0])


@pytest.mark.parametrize(
    ("model_type", "head", "settings"),
    [
        ("gemma3_text", "", {"use_bidirectional_attention": True}),
        ("llama", "", {"is_causal": False}),
        ("modernbert", "SequenceClassification", {"classifier_pooling": "mean"}),
        ("llama", "SequenceClassification", {"pad_token_id": None}),
        ("gpt2", "SequenceClassification", {"pad_token_id": None}),
    ],
)
def test_variants(model_type, head, settings):
    stock, patched = tiny.pair(model_type, head, **settings)
    ids = [row["input_ids"] for row in tiny.examples(stock)]
    for member, tokens in zip(patched(nested_tensor(ids))[0], ids):
        assert_close(member, stock(tokens[None])[0][0])
    assert patched.config.pad_token_id == stock.config.pad_token_id


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "bert", "roberta"])
def test_positions_and_token_types_from_the_caller(model_type):
    stock, patched = tiny.pair(model_type)
    rows = tiny.examples(stock)
    for row in rows:
        row["position_ids"] = torch.arange(len(row["input_ids"])) + int(torch.randint(2, 30, ()))
        if model_type != "llama":
            row["token_type_ids"] = torch.randint(2, row["input_ids"].shape)
    batch = tiny.padded(rows, "left" if model_type in tiny.DECODERS else "right")
    real = batch["attention_mask"].bool()
    expected = stock(**batch).last_hidden_state[real]
    assert_close(patched(**tiny.nested(rows)).last_hidden_state.values(), expected)
    assert_close(patched(**batch).last_hidden_state[real], expected)


def test_positions_that_restart_keep_documents_apart():
    stock, patched = tiny.pair("llama", "LM", use_cache=False)
    rows = tiny.examples(stock, (7, 3))
    rows[0]["position_ids"], rows[1]["position_ids"] = torch.tensor([0, 1, 2, 0, 1, 2, 3]), torch.arange(3)
    for member, row in zip(patched(**tiny.nested(rows)).logits, rows):
        assert_close(member, stock(row["input_ids"][None], position_ids=row["position_ids"][None]).logits[0])


def test_rope_scaling_follows_the_padded_batch():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    stock, patched = tiny.pair("llama", rope_parameters=rope, max_position_embeddings=6)
    rows = tiny.examples(stock)
    batch = tiny.padded(rows)
    expected = stock(**batch).last_hidden_state[batch["attention_mask"].bool()]
    assert_close(patched(**tiny.nested(rows)).last_hidden_state.values(), expected)


@pytest.mark.parametrize("labels", [[0.5, -1.0], [[1.0, 0.0, 1.0], [0.0, 0.5, 1.0]]])
@pytest.mark.parametrize("model_type", ["llama", "bert"])
def test_regression_and_multi_label_targets(model_type, labels):
    stock, patched = tiny.pair(model_type, "SequenceClassification", num_labels=torch.tensor(labels[0]).numel())
    rows = [row | {"labels": label} for row, label in zip(tiny.examples(stock, (3, 3)), labels)]
    assert_close(patched(**tiny.nested(rows)).loss, stock(**tiny.padded(rows)).loss)


def test_an_answer_past_the_end_of_its_sequence_is_ignored():
    stock, patched = tiny.pair("bert", "QuestionAnswering")
    rows = tiny.examples(stock, (9, 4))
    rows[1] |= {"start_positions": 4, "end_positions": 6}
    assert_close(patched(**tiny.nested(rows)).loss, stock(**tiny.padded(rows[:1])).loss)


@pytest.mark.parametrize("model_type", ["llama", "bert", "modernbert"])
def test_inference_in_pieces(model_type, monkeypatch):
    monkeypatch.setattr("hf_nested.patch.batches.pieces.PIECE_TOKENS", 10)
    monkeypatch.setattr("hf_nested.patch.batches.pieces.PIECE_ELEMENTS", 0)
    stock, patched = tiny.pair(model_type)
    rows = tiny.examples(stock)
    batch = tiny.padded(rows) | {"output_hidden_states": True, "use_cache": False}
    real = batch["attention_mask"].bool()
    with torch.no_grad(), tiny.Watch() as watch:
        outputs = [patched(**batch), patched(**tiny.nested(rows), output_hidden_states=True)]
    assert max(watch.rows) < real.sum() / 2
    for name, expected in tensors(stock(**batch)).items():
        mask = ... if name == "pooler_output" else real
        for output in outputs:
            assert_close(tensors(output)[name][mask], expected[mask])


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt2", "bert", "modernbert"])
def test_bf16_error_is_at_most_twice_stocks(model_type, autocast):
    reference = tiny.build(model_type, "LM")
    rows = tiny.examples(reference, (17, 30, 9, 22))

    def errors(model, batch):
        model.load_state_dict(reference.state_dict())
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            outputs = (model if autocast else model.bfloat16())(**batch)
        grads = tiny.gradients(model, outputs.loss)
        logits = outputs.logits[real] - exact.logits[real]
        return logits.norm(), torch.cat([(grads[name] - grad).flatten() for name, grad in exact_grads.items()]).norm()

    real = tiny.padded(rows)["attention_mask"].bool()
    exact = reference(**tiny.padded(rows))
    exact_grads = tiny.gradients(reference, exact.loss)
    stock, patched = tiny.pair(model_type, "LM")
    for ours, theirs in zip(errors(patched, tiny.nested(rows)), errors(stock, tiny.padded(rows))):
        assert ours <= 2 * theirs


@pytest.mark.parametrize("model_type", tiny.CONFIGS)
def test_no_activation_has_the_padded_size(model_type):
    patched = tiny.pair(model_type, "LM")[1]
    lengths = [128] + [2] * 127
    batch = tiny.nested(tiny.examples(patched, lengths))
    with tiny.Watch() as watch:
        patched(**batch).loss.backward()
    weights = max(parameter.numel() for parameter in patched.parameters())
    assert watch.largest <= max(weights, len(lengths) * max(lengths) * 32 // 6)
