"""Weights that are offloaded, replicated or quantised, and layers with other kernels."""

import copy
import threading

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM

from hf_nested import nested_tensor, patch_model
from tests import tiny
from tests.integrations.common import assert_same_results
from tests.tiny import assert_close


def loaded(folder, **options):
    """A patched model and a stock one, from one checkpoint."""
    tiny.build("llama", "LM", hidden_size=64, intermediate_size=128, head_dim=16).save_pretrained(folder)
    ours, theirs = (AutoModelForCausalLM.from_pretrained(folder, **copy.deepcopy(options)) for _ in range(2))
    return patch_model(ours), theirs


def assert_same_tokens(ours, theirs):
    prompts, settings = [row["input_ids"] for row in tiny.examples(theirs)], {"max_new_tokens": 4}
    alone = [theirs.generate(prompt[None], **settings)[0].tolist() for prompt in prompts]
    assert ours.generate(nested_tensor(prompts), **settings).tolist() == alone


@pytest.mark.parametrize("on_disk", [("model.layers.1", "lm_head"), ("model.embed_tokens", "model.layers.0")])
def test_offloading(tmp_path, attended, on_disk):
    parts = ("model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head")
    device_map = {part: "disk" if part in on_disk else "cpu" for part in parts}
    ours, theirs = loaded(tmp_path, device_map=device_map, offload_folder=tmp_path / "offload")
    attended.clear()
    with torch.no_grad():
        assert_same_results(ours, theirs)
    assert attended == [list(tiny.LENGTHS)] * 4
    assert_same_tokens(ours, theirs)
    assert all(weight.is_meta for part in on_disk for weight in ours.get_submodule(part).parameters())


@pytest.mark.parametrize("form", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
@pytest.mark.parametrize("patch_first", [True, False])
def test_torchao(attended, form, patch_first):
    torchao = pytest.importorskip("torchao.quantization")
    theirs = tiny.build("llama", "LM")
    ours = patch_model(copy.deepcopy(theirs)) if patch_first else copy.deepcopy(theirs)
    for model in (ours, theirs):
        torchao.quantize_(model, getattr(torchao, form)())
    patch_model(ours)
    attended.clear()
    with torch.no_grad():  # an activation that is rounded to 8 bits may fall on the other side of a step
        assert_same_results(ours, theirs, tolerance=3e-2 if "Dynamic" in form else 3e-5)
    assert attended == [list(tiny.LENGTHS)] * 4


def test_qlora(tmp_path, attended):
    pytest.importorskip("bitsandbytes")
    config, models = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"), []
    for model in loaded(tmp_path, quantization_config=config, device_map="cpu"):
        torch.manual_seed(1)
        adapter = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
        models.append(get_peft_model(prepare_model_for_kbit_training(model), adapter).train())
    attended.clear()
    assert_same_results(*models)
    assert attended


@pytest.mark.parametrize("threshold", [0.0, 2.0])
def test_bitsandbytes_in_8_bits(tmp_path, attended, threshold):
    """With a threshold, an outlier in any row, even one of padding, changes how every row is rounded."""
    pytest.importorskip("bitsandbytes")
    config = transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=threshold)
    ours, theirs = loaded(tmp_path, quantization_config=config, device_map="cpu")
    attended.clear()
    with torch.no_grad():
        assert_same_results(ours, theirs, tolerance=5e-2)
    assert attended


def test_data_parallel_replicas_run_on_their_own_weights(attended):
    """`nn.DataParallel` needs GPUs. These are its steps: replicate each module, and run the replicas in threads."""
    stock, patched = tiny.pair("llama", "LM")
    replicas = {module: module._replicate_for_data_parallel() for module in patched.modules()}
    for module, replica in replicas.items():
        replica._modules.update({name: replicas[child] for name, child in module._modules.items()})
        for name, parameter in module._parameters.items():
            setattr(replica, name, None if parameter is None else parameter * 1.5)
    for parameter in stock.parameters():
        parameter.data *= 1.5
    batch, results = tiny.padded(tiny.examples(stock)), []
    attended.clear()
    thread = threading.Thread(target=lambda: results.append(replicas[patched](**batch).loss))
    thread.start()
    thread.join()
    assert_close(results[0], stock(**batch).loss)
    assert attended


def test_data_parallel_on_a_nested_batch_says_how_to_launch():
    batch = nested_tensor([[4, 5], [6]])
    with pytest.raises(NotImplementedError, match="accelerate launch"), torch._C.DisableTorchFunctionSubclass():
        torch.chunk(batch, 2)  # as its scatter does, from C++
