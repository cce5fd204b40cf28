"""Patched models on the CUDA backends."""

import copy
import sys
from types import SimpleNamespace

import pytest
import torch
from transformers import modeling_flash_attention_utils as loader
from transformers.integrations import hub_kernels
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_nested import patch_model
from tests import tiny
from tests.attention import stand_ins

MODELS = ["llama", "mistral", "gemma2", "gpt2", "bert", "modernbert"]


def error(model, reference, rows, batch):
    """The largest errors of the logits and of the gradients, against the fp32 model on the padded batch."""
    expected, mask = reference(**tiny.padded(rows)), tiny.padded(rows)["attention_mask"].bool()
    output = model(**{name: value.to(model.device) for name, value in batch.items()})
    logits = output.logits if type(output.logits) is torch.Tensor else output.logits.to_padded_tensor(0)
    ours, truth = tiny.gradients(model, output.loss), tiny.gradients(reference, expected.loss)
    gradients = torch.cat([(ours[name].cpu() - truth[name]).flatten() for name in truth])
    return torch.stack([(logits.cpu() - expected.logits)[mask].norm(), gradients.norm()])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("model_type", MODELS)
def test_training_is_as_precise_as_stock(request, model_type, dtype, device):
    gpu = request.getfixturevalue("gpu") if device == "cpu" else None
    reference = tiny.build(model_type, "LM")
    rows, stock = tiny.examples(reference), copy.deepcopy(reference).to(device, dtype)
    ours = error(patch_model(copy.deepcopy(stock)), reference, rows, tiny.nested(rows))
    assert (ours <= 2 * error(stock, reference, rows, tiny.padded(rows)) + 1e-3).all()
    if gpu and model_type in ("llama", "bert"):
        assert gpu.calls[-1] == ("efficient backward" if dtype == torch.float32 else "flash backward")


def package(varlen):
    def flash_attn_func(q, k, v, softmax_scale=None, causal=False, window_size=(None, None), **unused):
        offsets = [torch.arange(len(t) + 1, dtype=torch.int32) * t.shape[1] for t in (q, k)]
        names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
        options = dict(zip(names, (*offsets, q.shape[1], k.shape[1])), causal=causal, window_size=window_size)
        output = varlen(*(t.flatten(0, 1).contiguous() for t in (q, k, v)), softmax_scale=softmax_scale, **options)
        return (output[0] if isinstance(output, tuple) else output).view(q.shape)

    return SimpleNamespace(flash_attn_func=flash_attn_func, flash_attn_varlen_func=varlen, flash_attn_with_kvcache=None)


@pytest.mark.parametrize(
    ("name", "version"), [("flash_attention_3", "3"), ("flash_attention_4", "4"), ("someone/flash-attn2", "2")]
)
def test_a_model_keeps_the_kernel_that_it_was_loaded_with(gpu, monkeypatch, name, version):
    monkeypatch.setitem(sys.modules, "flash_attn_interface", package(stand_ins.flash_attn_3))
    monkeypatch.setitem(sys.modules, "flash_attn.cute", package(stand_ins.flash_attn_4))
    monkeypatch.setattr(hub_kernels, "load_and_register_attn_kernel", lambda *_, **__: package(stand_ins.flash_attn_2))
    for registry in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS):
        monkeypatch.setitem(registry._global_mapping, name, registry["flash_attention_2"])
    for loaded in [key for key in vars(loader) if key.endswith(("_fn", "_loaded_implementation"))]:
        monkeypatch.setattr(loader, loaded, None)

    reference = tiny.build("mistral", "LM")
    rows, stock = tiny.examples(reference), copy.deepcopy(reference).bfloat16()
    allowed = 2 * error(stock, reference, rows, tiny.padded(rows))
    stock.config._attn_implementation_internal = name
    model = patch_model(stock)
    for batch in (tiny.nested(rows), tiny.padded(rows)):
        assert (error(model, reference, rows, batch) <= allowed).all()
        assert gpu.calls[-2:] == [version] * 2 and "flash" not in gpu.calls


@pytest.mark.parametrize("capability", [0, 90])
@pytest.mark.parametrize("model_type", MODELS)
def test_a_collated_batch_reads_nothing_back(gpu, model_type, capability):
    # The meta device holds no values, so reading one raises.
    model = patch_model(tiny.build(model_type, "LM")).to("meta", torch.bfloat16).train()
    gpu.capability = capability
    with torch.profiler.profile() as profile:
        output = model(**tiny.nested(tiny.examples(model)).to("meta"))
    fused = any(event.name == "aten::_flash_attention_forward" for event in profile.events())
    assert output.loss.is_meta and fused == (capability > 0 and model_type != "gemma2")


@pytest.mark.cuda
@pytest.mark.parametrize("model_type", MODELS)
def test_a_collated_batch_never_waits_for_the_gpu(model_type):
    model = patch_model(tiny.build(model_type, "LM").to("cuda", torch.bfloat16)).train()
    first, second = (tiny.nested(tiny.examples(model, lengths)).to("cuda") for lengths in ([3, 4], tiny.LENGTHS))
    model(**first)  # an installed flash-attn is checked on first use
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = model(**second).loss
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
