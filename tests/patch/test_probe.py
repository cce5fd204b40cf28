"""The probe, `patch_report` and `strict`."""

import copy
import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModel, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput
from transformers.models.llama.modeling_llama import LlamaMLP

from benchmarks.sweep.architectures import build
from hf_nested import NestedCollator, nested_tensor, patch_model, patch_report
from hf_nested.attention.portable import Portable
from hf_nested.bench import parity
from hf_nested.kernels.cpu import compiled_kernels
from hf_nested.patch.override import Override
from tests import tiny
from tests.tiny import assert_close

pytestmark = pytest.mark.usefixtures("torch_matmul")


def fresh(model_type, dtype=torch.float32, **settings):
    """At transformers' own initialisation."""
    config = AutoConfig.for_model(
        model_type, vocab_size=tiny.VOCAB, pad_token_id=1, **tiny.CONFIGS[model_type] | settings
    )
    return AutoModel.from_config(config, dtype=dtype).eval()


def assert_exact(stock, patched):
    rows = parity.examples(stock)
    assert parity.nested_batch(stock, patched, rows) < parity.TOLERANCE
    assert all(parity.padded_batch(stock, patched, rows, side) < parity.TOLERANCE for side in ("left", "right"))


@pytest.mark.parametrize("shrinks", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_faint_leak_in_a_fresh_model_is_caught(dtype, shrinks, monkeypatch):
    forward = LlamaMLP.forward

    def leaking(self, hidden):
        return forward(self, hidden + 1e-4 * hidden.cumsum(1))

    leaking = tiny.written_in(forward.__module__, leaking)  # as if a later transformers did this
    if not shrinks:
        monkeypatch.setattr("hf_nested.patch.probing.miniature.MOST_PARAMETERS", 0)
        monkeypatch.setattr("hf_nested.patch.probing.probe._miniatures", {})
    assert patch_report(patch_model(fresh("llama", dtype))).modes == {"": "packed"}
    monkeypatch.setattr(LlamaMLP, "forward", leaking)
    report = patch_report(patch_model(fresh("llama", dtype)))
    assert report.modes == {"": "grouped"} and "leaks" in str(report)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("model_type", ["gemma2", "bert", "modernbert"])
def test_no_false_alarm_in_half_precision(model_type, dtype):
    assert patch_report(patch_model(tiny.build(model_type, "LM").to(dtype), strict=True)).probe_error < 0.05


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_next", "t5", "mpnet"])
def test_bf16_gets_the_modes_of_fp32(model_type):
    reports = [patch_report(patch_model(build(model_type).to(dtype))) for dtype in (torch.float32, torch.bfloat16)]
    assert reports[0].modes == reports[1].modes and reports[0].padded == reports[1].padded


@pytest.mark.filterwarnings("ignore:patch_model cannot")
@pytest.mark.parametrize("model_type", ["llama", "rwkv", "big_bird", "recurrent_gemma", "t5"])
def test_the_probe_leaves_no_trace(model_type, monkeypatch):
    monkeypatch.setattr("hf_nested.patch.probing.probe._miniatures", {})
    model = build(model_type).train()
    if model_type == "llama":
        rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
        model = tiny.build("llama", "LM", rope_parameters=rope, max_position_embeddings=6).train()
    next(model.children()).eval()
    calls = []
    model.register_forward_hook(lambda *args: calls.append(args))

    def state():
        tensors = [x.clone() for x in (*model.parameters(), *model.buffers(), torch.get_rng_state())]
        flags = [(type(module), module.training) for module in model.modules()]
        return tensors, (flags, model.config.to_dict(), random.getstate(), np.random.get_state()[1].tolist())

    before = state()
    patch_model(model)
    torch.testing.assert_close(state()[0], before[0], rtol=0, atol=0)
    assert state()[1] == before[1]
    assert not calls and all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("model_type", ["llama", "t5", "mpnet", "convbert"])
@pytest.mark.filterwarnings("ignore:patch_model cannot")
def test_a_model_that_gets_its_weights_later(model_type):
    stock = build(model_type)
    patched = patch_model(copy.deepcopy(stock).to("meta"))
    assert patch_report(patched).modes == patch_report(patch_model(copy.deepcopy(stock))).modes
    patched.to_empty(device="cpu").load_state_dict(stock.state_dict())
    for ours, theirs in zip(patched.buffers(), stock.buffers()):
        ours.copy_(theirs)
    patched.tie_weights()
    assert_exact(stock, patched)


def test_a_backend_that_fails_after_a_move_is_found(monkeypatch):
    stock, patched = tiny.pair("llama", "LM")
    attend = Portable.__call__
    monkeypatch.setattr(Portable, "__call__", lambda self, call: attend(self, call).roll(1, 0))
    stock, patched = stock.double(), patched.double()
    assert_exact(stock, patched)
    assert patch_report(patched).modes == {"model": "grouped"}


class OwnConfig(PreTrainedConfig):
    model_type = "own"


class OwnBlock(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.project, self.up, self.down = nn.Linear(size, 3 * size), nn.Linear(size, 40), nn.Linear(40, size)

    def forward(self, hidden, mask):
        query, key, value = self.project(hidden).chunk(3, -1)
        hidden = hidden + (query @ key.mT).masked_fill(~mask, -1e9).softmax(-1) @ value
        return hidden + self.down(self.up(hidden).relu())


class OwnModel(PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens, self.blocks = (
            nn.Embedding(config.vocab_size, 16),
            nn.ModuleList([OwnBlock(16), OwnBlock(16)]),
        )

    def forward(self, input_ids, attention_mask=None):
        hidden, mask = self.embed_tokens(input_ids), torch.ones(input_ids.shape[1], input_ids.shape[1]).tril().bool()
        if attention_mask is not None and self.config.masks:
            mask = mask & attention_mask.bool()[:, None]
        for block in self.blocks:
            hidden = block(hidden, mask)
        return BaseModelOutput(hidden)


class OwnForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model, self.lm_head = OwnModel(config), nn.Linear(16, config.vocab_size)

    def forward(self, input_ids, attention_mask=None, labels=None):
        logits = self.lm_head(self.model(input_ids, attention_mask)[0])
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size)
        return CausalLMOutput(loss, logits)


@pytest.mark.parametrize("masks", [True, False])
def test_a_model_with_its_own_code(masks):
    stock = OwnForCausalLM(OwnConfig(vocab_size=tiny.VOCAB, masks=masks)).eval()
    patched, rows = patch_model(copy.deepcopy(stock)), parity.examples(stock)
    report = patch_report(patched)
    assert "feed-forward" in report.unpadded and ("padded on the left" in report.limits) != masks
    assert_exact(stock, patched)
    for model, batch in ((patched, NestedCollator()(rows)), (patched.model, parity.padded(stock, rows))):
        with torch.no_grad(), tiny.Watch() as watch:
            model(**{name: x for name, x in batch.items() if name != "labels"})
        assert max(watch.rows) == sum(parity.LENGTHS)


def test_the_report_counts_padding_and_fallbacks():
    patched = tiny.pair("llama", "LM")[1]
    rows = tiny.examples(patched)
    patched(**tiny.nested(rows))
    patched(**tiny.padded(rows))
    patched(**tiny.padded(rows) | {"labels": tiny.padded(rows)["input_ids"]})
    report = patch_report(patched)
    assert (report.tokens, report.padding_avoided) == (2 * 32, 2 * (6 * 12 - 32))
    assert report.fallbacks == {"the loss reads padding through labels": 1}
    backend = "CpuFlash" if compiled_kernels() else "Portable"
    assert report.fully_unpadded and report.attention == backend and report.probe_error < 1e-5
    assert str(report).startswith("LlamaForCausalLM: fully unpadded") and "80 of padding avoided (56%)" in str(report)
    patched.model.layers[0].register_forward_hook(lambda *args: None)
    assert "hooks into the model" in patch_report(patched).padded["layers"]
    with pytest.raises(ValueError, match="not patched"):
        patch_report(tiny.build("bert"))


@pytest.mark.parametrize(("model_type", "reason"), [("mpnet", "AttentionInterface"), ("lfm2", "Lfm2ShortConv")])
def test_strict_raises_and_leaves_the_model_stock(model_type, reason):
    model = build(model_type)
    with pytest.raises(ValueError, match=f"(?s)cannot run fully unpadded.*{reason}"):
        patch_model(model, strict=True)
    assert not any(map(Override.of, model.modules())) and model.config._attn_implementation in ("eager", "sdpa")


def test_it_warns_once_and_only_when_nothing_is_gained():
    stock, model = build("fnet"), build("fnet")
    with pytest.warns(UserWarning, match="cannot make FNetForMaskedLM faster"):
        patch_model(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        patch_model(model)
        patch_model(build("mpnet"))
    assert_close(model(nested_tensor([[5, 6, 7], [8]])).logits[1], stock(torch.tensor([[8]])).logits[0])
