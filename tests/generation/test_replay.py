"""Decoding steps as graphs. Without a GPU, a recording of torch's operations stands in for the CUDA graph."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_nested import NestedCache
from hf_nested.compat import CACHE
from tests import tiny
from tests.generation.common import ENDS, padded, pair, prompts


class Recording(TorchDispatchMode):
    """Like a CUDA graph, it repeats operations on the same memory with the same numbers, and may not read a value."""

    def __init__(self):
        super().__init__()
        self.operations, self.constants = [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if func is torch.ops.aten.lift_fresh.default or self.constants.issuperset(tensors):
            self.constants.update(x for x in tree_leaves(result) if isinstance(x, torch.Tensor))
            return result  # the host may work out what it likes
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags), func
        if not func.is_view:
            self.operations.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        for func, args, kwargs, result in self.operations:
            for kept, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs))):
                if isinstance(kept, torch.Tensor) and kept is not new:
                    kept.copy_(new)


def static_attention(query, keys, values, reads, *, scale, softcap, sinks, bias):
    """Like the GPU's kernel, and unlike the CPU's, it reads its indices on the device."""
    slots, columns = reads.table.index_select(0, reads.rows), torch.arange(reads.table.shape[1])
    seen = (columns >= reads.firsts[:, None]) & (columns < reads.lasts[:, None])
    key, value = (
        pool.index_select(0, (slots * seen).flatten()).unflatten(0, seen.shape).nan_to_num().transpose(1, 2)
        for pool in (keys, values)
    )
    options = {"attn_mask": seen[:, None, None], "scale": scale, "enable_gqa": True}
    return torch.nn.functional.scaled_dot_product_attention(query[:, :, None], key, value, **options)[:, :, 0]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    def record(job, device):
        with Recording() as recording:
            outputs = job()
        return recording.replay, outputs

    if request.param == "cpu":
        monkeypatch.setattr("hf_nested.generation.replay.can_record", lambda device: True)
        monkeypatch.setattr("hf_nested.generation.replay.record", record)
        monkeypatch.setattr("hf_nested.generation.step.pooled_attention", static_attention)
    return request.param


@pytest.mark.parametrize("settings", [{"eos_token_id": ENDS}, {"min_new_tokens": 60}, {"num_beams": 3}])
@pytest.mark.parametrize("model_type", ["llama", "qwen2", "gpt2"])
def test_replayed_steps_give_the_stock_tokens(model_type, settings, device, monkeypatch):
    monkeypatch.setattr("hf_nested.generation.replay.LEAST_WIDTH", 16)
    stock, patched = (model.to(device) for model in pair(model_type))
    batch = {name: x.to(device) for name, x in padded(prompts()).items()} | settings | {"max_new_tokens": 60}
    cache, passes = NestedCache(cuda_graphs=True), []
    patched.generate(**batch | {"max_new_tokens": 1, "min_new_tokens": 0})
    patched.lm_head.register_forward_hook(tiny.written_in("torch.counting", lambda *args: passes.append(None)))
    sequences = patched.generate(**batch, **{CACHE: cache})
    assert torch.equal(sequences, stock.generate(**batch))
    assert cache.graphs and len(passes) < min(16, sequences.shape[1] - 12)


@pytest.mark.cuda
@pytest.mark.parametrize("lengths", [(9,), (7, 1, 40, 4)])
@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_bf16_steps_on_a_gpu(model_type, lengths):
    stock, patched = (model.cuda() for model in pair(model_type))
    batch = {name: x.cuda() for name, x in padded(prompts(lengths)).items()}
    batch |= {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    batch["prefix_allowed_tokens_fn"] = lambda index, ids: [9 + len(ids) % (tiny.VOCAB - 9)]
    exact = torch.stack(stock.generate(**batch).logits)
    ours, theirs = (torch.stack(model.bfloat16().generate(**batch).logits) - exact for model in (patched, stock))
    assert ours.norm() <= 2 * theirs.norm()
