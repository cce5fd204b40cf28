"""The decoding kernel, through `pooled_attention`, against a loop over the queries."""

import sys

import numpy as np
import pytest
import torch

from hf_nested.attention import Reads, pooled_attention
from hf_nested.kernels import decode
from tests.attention.pools import Step
from tests.attention.reference import assert_near


@pytest.fixture
def device(device, monkeypatch):
    """On the CPU, send every call to the kernel, and fill the gaps in Triton's interpreter."""
    import triton.language as tl
    from triton.runtime import interpreter

    if device == "cuda":
        assert decode.supports(torch.empty(1, 1, 8, device=device))
        return device
    monkeypatch.setattr(decode, "supports", lambda pool: True)
    # Triton defined these two for its compiler when it was imported.
    monkeypatch.setattr(tl, "max", lambda x, axis: tl.reduce(x, axis, tl.standard._elementwise_max))
    monkeypatch.setattr(tl, "sum", lambda x, axis: tl.reduce(x, axis, tl.standard._sum_combine))
    # It holds scalars as arrays of one element, which NumPy 2.4 no longer takes as the bounds of a loop.
    bounds = lambda *ends: range(*(end.handle.data.item() if hasattr(end, "handle") else int(end) for end in ends))  # noqa: E731
    monkeypatch.setattr(sys.modules["hf_nested.kernels.decode_triton"], "range", bounds, raising=False)
    dot = interpreter.InterpreterBuilder.create_dot

    def widened(handle):  # it holds bf16 as integers, and would multiply those
        if handle.dtype != tl.bfloat16:
            return handle
        return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    monkeypatch.setattr(
        interpreter.InterpreterBuilder, "create_dot", lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    )
    return device


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_random_steps(device, dtype):
    for seed in range(12):
        Step.random(seed + 100 * dtype.itemsize, most=4).check(dtype, device)


@pytest.mark.parametrize("sinks", [False, True])
def test_split_keys_merge_also_where_shares_are_empty(device, sinks):
    Step([600, 0, 1, 65], heads=(2, 1), sinks=sinks, softcap=3.0, bias_rows=4).check(torch.float16, device)


@pytest.mark.parametrize(("heads", "sizes"), [((71, 1), (80, 80)), ((40, 2), (256, 256)), ((2, 2), (192, 128))])
def test_large_heads_and_groups(device, heads, sizes):
    step = Step([70, 3], heads, sizes, sinks=True, bias_rows=1)
    step.tensors["query"] /= 4
    step.check(torch.float16, device)


def test_extreme_scores(device):
    step = Step([200, 40], heads=(2, 1), bias_rows=2)
    step.tensors["bias"][..., :36] = -torch.inf  # whole blocks of keys
    expected = step.looped()
    step.tensors["bias"] += 256
    assert_near(step.ours(device=device), expected, torch.float32, step, slack=20)
    step.tensors["query"] *= 1024
    step.softcap, step.tensors["bias"] = 2.0, step.tensors["bias"] - 256
    assert_near(step.ours(device=device), step.looped(), torch.float32, step, slack=20)


def test_strided_arguments(device):
    step = Step([9, 20, 4], sinks=True, bias_rows=3)
    tensors = {name: tensor.to(device) for name, tensor in step.tensors.items()}
    spread = lambda tensor: torch.stack([tensor, tensor], -1).to(device)[..., 0]  # noqa: E731
    tensors |= {name: spread(tensors[name]) for name in ("query", "sinks", "bias")}
    table, *ranges = step.indices
    for view in (spread(table), table.to(device).repeat(1, 2)[:, : table.shape[1]]):
        output = pooled_attention(reads=Reads(view, *map(spread, ranges)), scale=0.2, **tensors)
        assert_near(output, step.looped(), torch.float32, step)


def test_nothing_outside_the_table_or_the_pools_is_read(device):
    pool = torch.tensor([torch.nan, 2, 4, torch.nan], device=device)[:, None, None].repeat(1, 1, 16)[1:3]
    table = torch.tensor([[1] * 4, [0, -1, 2, 0], [1] * 4], dtype=torch.int32, device=device)[1:2]
    ranges = torch.tensor([[0, 1, -1, 0], [-3, 0, 0, 3], [7, 4, 4, 1]], dtype=torch.int32, device=device)
    output = pooled_attention(torch.zeros(4, 1, 16, device=device), pool, pool, Reads(table, *ranges), scale=1.0)
    assert output[:, 0, 0].tolist() == [2, 0, 0, 0]


def test_pools_of_more_than_two_billion_elements(device, tmp_path):
    slots, size = 2**23 + 2, 256
    if device == "cpu":  # a sparse file, of which only the last page is touched
        pool = torch.from_numpy(np.memmap(tmp_path / "pool", np.float16, "w+", shape=(slots, 1, size)))
    else:
        pool = torch.empty(slots, 1, size, dtype=torch.float16, device=device)
    pool[-1] = 3
    indices = torch.tensor([[slots - 1], [0], [0], [1]], dtype=torch.int32, device=device)
    output = pooled_attention(pool[-1:] / 8, pool, pool, Reads(indices[:1], *indices[1:]), scale=0.1)
    assert torch.equal(output, pool[-1:])
    (tmp_path / "pool").unlink(missing_ok=True)


def test_the_operator_traces_and_gradients_go_around_it(device):
    step = Step([5, 2], sizes=(8, 4))
    query, keys, values = (tensor.nan_to_num().to(device) for tensor in step.tensors.values())
    indices = [index.to(device) for index in step.indices]
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(decode.attend, (query, keys, values, *indices, 0.2, None, None, None), test_utils=checks)
    pooled_attention(query.requires_grad_(), keys, values, Reads(*indices), scale=0.2).sum().backward()
    assert query.grad.abs().sum() > 0


@pytest.mark.cuda
@pytest.mark.parametrize("kernel", [True, False])
def test_a_cuda_graph_follows_the_reads(monkeypatch, kernel):
    if not kernel:
        monkeypatch.setattr(decode, "_HAS_TRITON", False)
    step = Step([900, 30, 0, 257], heads=(32, 8), sizes=(128, 128), sinks=True)
    tensors = {name: tensor.to("cuda", torch.bfloat16) for name, tensor in step.tensors.items()}
    reads, graph = Reads(*(index.cuda() for index in step.indices)), torch.cuda.CUDAGraph()
    reads.lasts.copy_(reads.firsts)
    pooled_attention(reads=reads, scale=0.2, **tensors)
    with torch.cuda.graph(graph):
        output = pooled_attention(reads=reads, scale=0.2, **tensors)
    reads.lasts.copy_(step.indices[3])
    graph.replay()
    assert_near(output, step.looped(), torch.bfloat16, step)
