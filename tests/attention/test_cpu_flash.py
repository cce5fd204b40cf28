"""Our CPU kernel, against a loop over the sequences."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from hf_nested.attention import CAUSAL, FULL, Band, cpu_flash, varlen, varlen_attention
from hf_nested.kernels.cpu import compiled_kernels
from hf_nested.tensor import Layout
from tests import tiny
from tests.attention.reference import Problem

pytestmark = pytest.mark.skipif(not compiled_kernels(), reason="needs Numba, and Linux on x86")


@pytest.fixture
def only_ours(monkeypatch):
    monkeypatch.setattr(varlen, "BACKENDS", (cpu_flash.CpuFlash(),))
    monkeypatch.setattr(cpu_flash, "FEWEST_QUERIES", 0)


@pytest.mark.parametrize("backward", [False, True])
def test_random_problems(only_ours, backward):
    for seed in range(150):
        Problem.random(seed, seed % 2, softcap=None, sinks=False, bias=False).check(backward=backward)


@pytest.mark.parametrize("band", [FULL, CAUSAL, Band(70, 0), Band(5, 5)])
@pytest.mark.parametrize("keys", [None, [300, 15, 64, 65, 2]])
@pytest.mark.parametrize("sizes", [(32, 64), (80, 40)])
def test_lengths_around_tiles_and_steps(only_ours, band, keys, sizes):
    Problem([129, 31, 32, 33, 64], keys, band, sizes=sizes).check()


def test_the_largest_head_and_a_larger_one():
    for size in (256, 257):
        problem = Problem([70, 9], sizes=(size, size))
        problem.tensors["query"] /= 8
        problem.check()


def test_any_strides(only_ours):
    problem = Problem([9, 40], heads=(2, 2), sizes=(32, 32))
    query, key, value = problem.tensors.values()
    states = torch.stack([query, key], 1)[:, 0], key.permute(2, 1, 0).contiguous().permute(2, 1, 0), value[:, :1]
    results = []
    for attend in (problem.ours, problem.looped):
        leaves = [x.detach().requires_grad_() for x in states]
        output = attend(*leaves[:2], leaves[2].expand(-1, 2, -1))
        results.append([output, *torch.autograd.grad(output.sum(), leaves)])  # whose gradient has no strides at all
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_large_scores_and_a_nan_that_stays_in_its_sequence(only_ours):
    layout, (query, key, value) = Layout.of([40, 7, 90]), torch.randn(3, 137, 2, 32)
    parts = zip(*((x.double().transpose(0, 1).split([40, 7, 90], 1)) for x in (query * 100, key, value)))
    expected = torch.cat([torch.nn.functional.scaled_dot_product_attention(*part) for part in parts], 1)
    expected, key[42, :, 3] = expected.transpose(0, 1).float(), torch.nan
    expected[40:47] = torch.nan
    actual = varlen_attention(query * 100, key, value, layout)
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-4, equal_nan=True)


def test_a_nan_in_a_hidden_key_stays_hidden(only_ours):
    problem = Problem([60], band=CAUSAL)
    problem.tensors["key"][-1] = torch.nan
    assert problem.ours(**problem.tensors).isnan().any(-1).any(-1).tolist() == [False] * 59 + [True]


def test_results_do_not_depend_on_the_threads(only_ours):
    problem, before = Problem([70, 5, 33], band=CAUSAL), torch.get_num_threads()

    def results(threads):
        torch.set_num_threads(threads)
        return problem._results(problem.ours, torch.float32, "cpu", backward=True)

    try:
        with ThreadPoolExecutor(3) as pool:
            first, *others = pool.map(results, [1, 2, 5] * 4)
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(others, [first] * len(others), rtol=0, atol=0)


def test_what_torch_must_see_goes_through_its_own_kernels():
    problem = Problem([9, 6], heads=(2, 2), sizes=(32, 32))
    tokens, upstream = problem.tensors["query"].requires_grad_(), torch.randn(3, 15, 2, 32)

    def results(attend):
        def run(x):
            return attend(x, x, x)

        with FlopCounterMode(display=False):
            counted = run(tokens)
            recomputed = checkpoint(run, tokens, use_reentrant=False)
        plain = run(tokens)
        with torch.autocast("cpu"):
            under_autocast = torch.autograd.grad(plain, tokens, upstream[0]) if attend == problem.ours else None
        return [
            counted,
            torch.autograd.grad(recomputed, tokens, upstream[0]),
            under_autocast or torch.autograd.grad(plain, tokens, upstream[0]),
            torch.autograd.grad(run(tokens), tokens, upstream, is_grads_batched=True),
            torch.autograd.grad(run(tokens), tokens, upstream[0], create_graph=True),
            torch.autograd.grad(checkpoint(run, tokens, use_reentrant=False), tokens, upstream[0]),
            torch.autograd.grad(run(tokens).sgn().sum(), tokens),
            torch.func.grad(lambda x: run(x).square().sum())(tokens),
        ]

    torch.testing.assert_close(results(problem.ours), results(problem.looped), rtol=1e-4, atol=1e-4)


def test_heads_of_different_sizes_raise():
    with pytest.raises(RuntimeError):
        varlen_attention(torch.ones(9, 2, 64), torch.ones(9, 2, 32), torch.ones(9, 2, 32), Layout.of([9]))


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_batch_without_padding_takes_it_too(family, monkeypatch):
    (stock, patched), ids, calls = tiny.pair(family, "LM"), torch.randint(5, 40, (3, 20)), []
    launch = compiled_kernels().attention.forward
    monkeypatch.setattr(compiled_kernels().attention, "forward", lambda *args: calls.append(args) or launch(*args))
    torch.testing.assert_close(patched(ids).logits, stock(ids).logits, rtol=1e-4, atol=1e-5)
    assert len(calls) == stock.config.num_hidden_layers


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_recorded_graph_holds_all_operations(pre_dispatch):
    (stock, patched), (first, second) = tiny.pair("bert", "LM"), torch.randint(5, 40, (2, 3, 20))
    graph = make_fx(lambda ids: patched(ids).logits, pre_dispatch=pre_dispatch)(first)
    torch.testing.assert_close(graph(second), stock(second).logits, rtol=1e-4, atol=1e-5)


def in_a_process(program, **environment):
    start = "from hf_nested.kernels.cpu import compiled_kernels; from tests.attention.reference import *\n"
    command, root = [sys.executable, "-c", start + program], Path(__file__).parents[2]
    subprocess.run(command, check=True, cwd=root, env=os.environ | environment)


def test_the_kernels_for_avx2(tmp_path):
    program = """
assert compiled_kernels().attention.LANES == 16
for rows in (5, 41):
    inputs = exact_noise(rows, 48), exact_noise(80, 48), exact_noise(80)
    torch.testing.assert_close(compiled_kernels().linear.product(*inputs), torch.nn.functional.linear(*inputs))
for band in (FULL, Band(20, 0)):
    Problem([70, 15, 16, 17], band=band, sizes=(48, 20)).check()
"""
    in_a_process(program, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma", NUMBA_CACHE_DIR=str(tmp_path))


def test_a_broken_numba_is_named_and_done_without(tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('needs an older NumPy')")
    program = """
import pytest
with pytest.warns(UserWarning, match="older NumPy"):
    Problem([9, 20]).check()
"""
    in_a_process(program, PYTHONPATH=os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))
