"""`torch.compile` of a model, of each layer, and through `TrainingArguments`."""

import copy
import random

import pytest
import torch
from accelerate.state import AcceleratorState
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import DataCollatorWithFlattening, Trainer, TrainingArguments

from hf_nested import NestedCollator, nested_tensor, patch_model, patch_report, unpatch_model
from tests import tiny
from tests.integrations import common
from tests.tiny import assert_close


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield


class Graphs:
    """A backend that keeps the operations of each graph."""

    def __init__(self, backend="eager"):
        self.compile, self.operations = CompileCounterWithBackend(backend), []

    def __call__(self, graph, inputs):
        self.operations.append(" ".join(str(node.target) for node in graph.graph.nodes if node.op != "placeholder"))
        return self.compile(graph, inputs)

    def assert_whole_layers(self, most):
        """A break would leave a graph without the attention, or without the feed-forward part."""
        assert 0 < len(self.operations) <= most
        for operations in self.operations:
            _, attention, rest = operations.partition("hf_nested.attention")
            assert attention and rest.count("linear") + rest.count("addmm") >= 3


def whole_model(model, backend):
    return torch.compile(model, backend=backend)


def layers_in_place(model, backend):
    for layer in layers(model):
        layer.compile(backend=backend, fullgraph=True)
    return model


def layers_wrapped(model, backend):
    for index, layer in enumerate(layers(model)):
        layers(model)[index] = torch.compile(layer, backend=backend, fullgraph=True)
    return model


def forwards_wrapped(model, backend):
    for layer in layers(model):
        layer.forward = torch.compile(layer.forward, backend=backend, fullgraph=True)
    return model


def layers(model):
    return next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))


def flattened(rows):
    return DataCollatorWithFlattening()(rows) | {"use_cache": False}


def batches(model, count):
    """Of every size, with one of a single sequence and one without padding."""
    chance = random.Random(0)
    sizes = [[chance.randint(2, 20) for _ in range(chance.randint(2, 7))] for _ in range(count - 2)]
    return [tiny.examples(model, lengths) for lengths in (*sizes, [5], [4, 4, 4])]


def assert_same_steps(stock, compiled, form, count):
    for rows in batches(stock, count):
        ours, theirs = compiled(**form(rows)).loss, stock(**tiny.padded(rows)).loss
        assert_close(ours, theirs)
        gradients = (tiny.gradients(model, loss).values() for model, loss in ((compiled, ours), (stock, theirs)))
        assert_close(*(dict(enumerate(each)) for each in gradients))


@pytest.mark.parametrize(
    ("compile", "model_type", "form", "count"),
    [
        (whole_model, "llama", tiny.nested, 50),
        (whole_model, "llama", tiny.padded, 50),
        (whole_model, "llama", flattened, 6),
        (whole_model, "gemma2", tiny.nested, 6),
        (whole_model, "bert", tiny.padded, 6),
        (layers_in_place, "qwen3", tiny.nested, 50),
        (layers_in_place, "gpt2", tiny.padded, 6),
        (layers_wrapped, "llama", tiny.nested, 6),
        (layers_wrapped, "mistral", flattened, 6),
        (forwards_wrapped, "roberta", tiny.nested, 6),
    ],
)
def test_few_graphs_without_breaks(compile, model_type, form, count):
    settings = {"scale_attn_by_inverse_layer_idx": False} if model_type == "gpt2" else {}
    settings |= (
        {"layer_types": ["sliding_attention", "full_attention"] * 2} if model_type in ("gemma2", "qwen3") else {}
    )
    (stock, patched), graphs = tiny.pair(model_type, "LM", **settings, num_hidden_layers=4), Graphs()
    assert_same_steps(stock, compile(patched, graphs), form, count)
    graphs.assert_whole_layers(most=3)


@pytest.mark.parametrize(("compile", "model_type"), [(whole_model, "llama"), (layers_wrapped, "bert")])
def test_with_checkpointing(compile, model_type):
    stock, patched = tiny.pair(model_type, "LM")
    patched.train().gradient_checkpointing_enable()
    assert_same_steps(stock, compile(patched, graphs := Graphs("aot_eager")), tiny.nested, 4)
    assert len(graphs.operations) == 1


def test_inductor():
    stock, patched = tiny.pair("llama", "LM")
    assert_same_steps(stock, torch.compile(patched), tiny.nested, 4)


def test_dropout_has_the_gradient_of_the_weights_that_it_dropped():
    model = tiny.build("llama", attention_dropout=0.5).double().train()
    compiled = torch.compile(patch_model(model), backend="aot_eager")
    embeddings = torch.randn(7, 32, dtype=torch.double, requires_grad=True)

    def run(values, seed=0):
        torch.manual_seed(seed)
        return compiled(inputs_embeds=nested_tensor([[0] * 3, [0] * 4]).with_values(values))[0].values()

    assert not torch.allclose(run(embeddings), run(embeddings, seed=1))
    weights, step = torch.randn(2, 7, 32, dtype=torch.double)
    (gradient,) = torch.autograd.grad((run(embeddings) * weights).sum(), embeddings)
    change = (run(embeddings + 1e-3 * step) - run(embeddings - 1e-3 * step)) / 2e-3
    assert (gradient * step).sum().item() == pytest.approx((change * weights).sum().item(), rel=1e-2)


def test_the_stock_cache_is_filled():
    stock, patched = tiny.pair("llama", "LM")
    batch = tiny.padded([{"input_ids": row["input_ids"]} for row in tiny.examples(stock)])
    with torch.no_grad():
        ours, theirs = (x(**batch, use_cache=True)[1] for x in (torch.compile(patched, backend="eager"), stock))
    for layer, expected in zip(ours.layers, theirs.layers, strict=True):
        assert_close(*(x.keys.transpose(1, 2)[batch["attention_mask"].bool()] for x in (layer, expected)))


@pytest.mark.parametrize("settings", [{}, {"bf16": True, "gradient_checkpointing": True}], ids=str)
def test_training_arguments(tmp_path, monkeypatch, settings):
    graphs, (stock, patched) = Graphs(), tiny.pair("llama", "LM")
    monkeypatch.setitem(torch._dynamo.backends.registry._COMPILER_FNS, "aot_eager", graphs)
    rows, losses = tiny.examples(stock, torch.randint(2, 20, (197,)).tolist()), []
    compiling = {"torch_compile": True, "torch_compile_backend": "aot_eager"}
    try:
        for model, collator, extra in ((stock, tiny.padded, {}), (patched, NestedCollator(), compiling)):
            arguments = TrainingArguments(str(tmp_path), **common.TRAINING | {"max_steps": 50} | settings | extra)
            losses.append(Trainer(model, arguments, collator, rows).train().training_loss)
    finally:
        AcceleratorState._reset_state(True)
    assert losses[1] == pytest.approx(losses[0], rel=1e-2 if settings else 1e-4)
    assert len(graphs.operations) == 1 and "hf_nested.attention" in graphs.operations[0]


def test_a_batch_that_keeps_its_padding_is_compiled_too():
    (stock, patched), graphs = tiny.pair("bert", "QuestionAnswering"), Graphs()
    assert_same_steps(stock, torch.compile(patched, backend=graphs), tiny.padded, 4)
    assert graphs.operations and "scaled_dot_product_attention" in graphs.operations[0]


def test_one_full_graph_is_the_stock_one():
    stock, patched = tiny.pair("llama", "LM")
    batch = tiny.padded(tiny.examples(stock))
    assert_close(torch.compile(patched, backend="eager", fullgraph=True)(**batch).logits, stock(**batch).logits)


@pytest.mark.parametrize("compile", [whole_model, layers_in_place])
def test_layers_that_take_nested_tensors(compile):
    """T5 counts positions along each sequence, so only the parts of its layers compile."""
    stock, rows = common.seq2seq("t5"), tiny.examples(tiny.build("llama", "LM"), (5, 2, 9))
    patched = patch_model(copy.deepcopy(stock))
    if compile is layers_in_place:
        patched.encoder.block[0].compile(backend="eager")
    compiled = compile(patched, "eager") if compile is whole_model else patched
    assert_close(compiled(**tiny.nested(rows)).loss, stock(**tiny.padded(rows)).loss)


def test_compiled_layers_generate_and_unpatch():
    stock, patched = tiny.pair("llama", "LM")
    layers_in_place(patched, "eager")
    prompts = [row["input_ids"] for row in tiny.examples(stock)]
    alone = [stock.generate(prompt[None], max_new_tokens=3)[0].tolist() for prompt in prompts]
    assert patched.generate(nested_tensor(prompts), max_new_tokens=3).tolist() == alone
    assert patch_report(patched).fully_unpadded
    assert_close(unpatch_model(patched)(prompts[0][None]).logits, stock(prompts[0][None]).logits)
    assert "hf_nested" not in repr([vars(layer) for layer in layers(patched)])
