"""The patch is per instance, reversible, and invisible to what is saved or copied."""

import copy
import inspect
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model

from hf_nested import NestedTensor, patch_model, unpatch_model
from tests import tiny
from tests.tiny import assert_close


def is_unpadded(model, batch):
    with tiny.Watch() as watch:
        model(**batch)
    return batch["input_ids"].numel() not in watch.rows


def test_patching_is_idempotent_and_reversible():
    model = tiny.build("llama", "LM")
    rows = tiny.examples(model)
    attributes = [set(vars(module)) for module in model.modules()]
    signature, keys = inspect.signature(model.forward), list(model.state_dict())
    assert patch_model(patch_model(model)) is model
    assert (inspect.signature(model.forward), list(model.state_dict())) == (signature, keys)
    assert is_unpadded(model, tiny.padded(rows))
    model(**tiny.nested(rows))
    assert unpatch_model(model) is model
    assert not is_unpadded(model, tiny.padded(rows))
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert model.config._attn_implementation == "sdpa"


def test_a_model_that_shares_the_configuration_is_untouched():
    first = tiny.build("llama")
    second = type(first)(first.config)
    patch_model(first)
    assert second.config._attn_implementation == "sdpa"
    batch = tiny.padded(tiny.examples(first))
    assert not is_unpadded(second, batch)
    third = type(first)(first.config)
    third.load_state_dict(second.state_dict())
    assert torch.equal(third(**batch)[0], second(**batch)[0])


def test_saved_files_are_stock(tmp_path):
    for model, name in zip(tiny.pair("gpt2", "LM"), ("stock", "patched")):
        model.save_pretrained(tmp_path / name)
    saved = [{path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("stock", "patched")]
    assert saved[0] == saved[1]


def pickled(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_copies_use_their_own_weights(duplicate):
    stock, patched = tiny.pair("llama", "LM")
    rows = tiny.examples(stock)
    patched(**tiny.nested(rows))
    twin = duplicate(patched)
    for parameter in patched.parameters():
        parameter.data.zero_()
    assert_close(twin(**tiny.nested(rows)).loss, stock(**tiny.padded(rows)).loss)
    assert is_unpadded(twin, tiny.padded(rows))


def test_a_data_parallel_replica_runs_itself():
    patched = tiny.pair("llama")[1]
    replica = patched._replicate_for_data_parallel()
    replica.norm = torch.nn.Threshold(torch.inf, 7.0)
    assert (replica(**tiny.nested(tiny.examples(patched)))[0] == 7).all()


def test_threads():
    stock, patched = tiny.pair("mistral", "LM")
    jobs = [tiny.examples(stock, torch.randint(2, 20, (4,)).tolist()) for _ in range(24)]
    batches = [(tiny.nested if index % 2 else tiny.padded)(rows) for index, rows in enumerate(jobs)]
    with ThreadPoolExecutor(4) as pool:
        losses = list(pool.map(lambda batch: patched(**batch).loss, batches))
    assert_close(torch.stack(losses), torch.stack([stock(**tiny.padded(rows)).loss for rows in jobs]))


def test_another_attention_implementation_after_patching():
    stock, patched = tiny.pair("llama")
    for model in (stock, patched):
        model.set_attn_implementation("eager")
    batch = tiny.padded(tiny.examples(stock))
    assert is_unpadded(patched, batch)
    assert_close(
        patched(**batch, output_attentions=True).attentions[0], stock(**batch, output_attentions=True).attentions[0]
    )
    assert unpatch_model(patched).config._attn_implementation == "eager"


def test_tuples_and_positional_arguments():
    stock, patched = tiny.pair("bert")
    batch = tiny.padded(tiny.examples(stock))
    hidden, pooled = patched(batch["input_ids"], batch["attention_mask"], return_dict=False)
    assert type(hidden) is torch.Tensor
    assert_close(pooled, stock(**batch).pooler_output)
    assert isinstance(patched(**tiny.nested(tiny.examples(stock)), return_dict=False)[0], NestedTensor)


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("targets", [["q_proj", "up_proj"], ["lm_head"]])
def test_lora(patch_first, targets):
    def adapted(model):
        torch.manual_seed(1)
        return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False))

    base = tiny.build("llama", "LM")
    stock, rows = adapted(copy.deepcopy(base)), tiny.examples(base)
    patched = adapted(patch_model(base)) if patch_first else patch_model(adapted(base))
    expected = tiny.gradients(stock, stock(**tiny.padded(rows)).loss)
    assert is_unpadded(patched, tiny.padded(rows))
    for batch in (tiny.nested(rows), tiny.padded(rows)):
        assert_close(tiny.gradients(patched, patched(**batch).loss), expected)
    naive = tiny.padded(rows) | {"labels": tiny.padded(rows)["input_ids"]}  # PEFT calls `forward`, past any hook
    assert_close(patched(**naive).loss, stock(**naive).loss)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("model_type", ["gemma2", "gpt2", "bert", "modernbert"])
def test_gradient_checkpointing(model_type, reentrant):
    stock, patched = tiny.pair(model_type, "LM")
    patched.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    jobs = [tiny.examples(stock), tiny.examples(stock, (3, 9))]
    expected = tiny.gradients(stock, sum(stock(**tiny.padded(rows)).loss for rows in jobs))
    for collate in (tiny.nested, tiny.padded):  # two forward passes before a backward pass
        assert_close(tiny.gradients(patched, sum(patched(**collate(rows)).loss for rows in jobs)), expected)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "bert"])
def test_the_onednn_route(model_type, monkeypatch):
    monkeypatch.setenv("HF_NESTED_CPU_MATMUL", "onednn")
    monkeypatch.setattr("hf_nested.kernels.cpu_matmul.LARGE_WEIGHT", 1)
    stock, patched = tiny.pair(model_type, "LM")
    rows = tiny.examples(stock)
    for _ in range(2):  # the second time with weights that changed behind autograd's back
        with tiny.Watch() as watch:
            actual = tiny.gradients(patched, patched(**tiny.nested(rows)).loss)
        assert model_type == "bert" or not watch.rows
        assert_close(actual, tiny.gradients(stock, stock(**tiny.padded(rows)).loss))
        for parameter in (*stock.parameters(), *patched.parameters()):
            parameter.data.mul_(0.9)
    with torch.no_grad():
        assert_close(patched(**tiny.nested(rows)).loss, stock(**tiny.padded(rows)).loss)


def test_the_route_follows_the_dtype(monkeypatch):
    monkeypatch.setenv("HF_NESTED_CPU_MATMUL", "onednn")
    patched = tiny.pair("llama")[1]
    batch, routed = tiny.nested(tiny.examples(patched)), []
    for dtype in (torch.float32, torch.bfloat16, torch.float32):
        assert patched.to(dtype)(**batch)[0].dtype == dtype
        routed.append("forward" in vars(patched.layers[0].mlp.up_proj))
    assert routed == [True, False, True]


@pytest.mark.parametrize("name", ["gelu_new", "gelu_fast", "gelu_accurate"])
def test_a_spelt_out_gelu_is_one_operation(name):
    stock, patched = tiny.pair("gpt2", "LM", activation_function=name)
    rows = tiny.examples(stock)
    with mock.patch("torch.tanh", side_effect=AssertionError):
        loss = patched(**tiny.nested(rows)).loss
    assert_close(tiny.gradients(patched, loss), tiny.gradients(stock, stock(**tiny.padded(rows)).loss))


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "bert"])
def test_the_blocked_route(model_type, monkeypatch):
    monkeypatch.setenv("HF_NESTED_CPU_MATMUL", "blocked")
    monkeypatch.setattr("hf_nested.kernels.cpu_matmul.BLOCKED_WEIGHT", 1)
    monkeypatch.setattr("hf_nested.kernels.cpu_matmul.BLOCK", 16)  # the vocabulary leaves a rest
    stock, patched = tiny.pair(model_type, "LM")
    batch = tiny.padded(tiny.examples(stock))
    with torch.no_grad(), mock.patch("torch.bmm", wraps=torch.bmm) as bmm:
        actual = patched(**batch).logits
    real = batch["attention_mask"].bool()
    assert bmm.called
    assert_close(actual[real], stock(**batch).logits[real])


@pytest.mark.parametrize("head", ["LM", "SequenceClassification", "QuestionAnswering"])
@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gpt2", "roberta", "modernbert"])
def test_a_collated_batch_never_waits_for_the_device(model_type, head):
    """The meta device has no values, so anything that reads one back fails."""
    patched = tiny.pair(model_type, head)[1].to("meta")
    loss = patched(**tiny.nested(tiny.examples(patched)).to("meta").to("meta")).loss
    loss.backward()
    assert loss.shape == () and patched.get_input_embeddings().weight.grad is not None


def test_a_compiled_model_stays_right():
    stock, patched = tiny.pair("llama", "LM")
    rows, compiled = tiny.examples(stock), torch.compile(patched, backend="eager")
    for batch in (tiny.padded(rows), tiny.nested(rows)):
        assert_close(compiled(**batch).loss, stock(**tiny.padded(rows)).loss)


def test_what_is_no_model_is_refused():
    with pytest.raises(TypeError, match="not Linear"):
        patch_model(torch.nn.Linear(2, 2))


def test_training_needs_no_optional_package():
    code = """
import sys
sys.modules.update(dict.fromkeys(["datasets", "triton", "flash_attn", "trl", "peft"]))
import tempfile
from transformers import Trainer, TrainingArguments
from hf_nested import NestedCollator
from tests import tiny
model = tiny.pair("llama", "LM")[1]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(folder, max_steps=1, use_cpu=True, report_to=[])
    Trainer(model, arguments, train_dataset=tiny.examples(model), data_collator=NestedCollator()).train()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
