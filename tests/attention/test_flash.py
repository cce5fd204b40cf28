"""The CUDA backends: on the CPU through the stand-ins, and on a GPU where there is one."""

import importlib
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from hf_nested.attention import CAUSAL, FULL, Band, FlashKernel, flash, varlen_attention
from hf_nested.tensor import Layout
from tests.attention import stand_ins
from tests.attention.reference import Problem

LENGTHS = [5, 1, 9, 4]
PLAIN = {"softcap": None, "bias": False}
on_cuda = pytest.mark.cuda


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=on_cuda)])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("gpu")
    return request.param


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_random_problems(device, dtype):
    for seed in range(40):
        Problem.random(seed, seed % 2, **PLAIN if seed % 4 else {}).check(dtype, device)


@pytest.mark.parametrize("band", [FULL, CAUSAL, Band(3, 0), Band(2, 2), Band(1, None), Band(None, 4), Band(None, 0, 4)])
@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys"),
    [([3, 4, 0, 5], None), ([2, 0, 5], [6, 3, 5]), ([1, 1], [7, 2]), ([12, 2], [3, 2])],
    ids=["self", "fewer queries", "one query", "more queries"],
)
def test_bands_and_sinks(device, queries, keys, band, sinks):
    Problem(queries, keys, band, sinks=sinks).check(torch.float16, device)


@on_cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("size", [64, 80, 128, 256])
@pytest.mark.parametrize("options", [{}, {"band": CAUSAL}, {"band": Band(127, 0), "sinks": True}, {"softcap": 3.0}])
def test_sequences_of_many_blocks(dtype, size, options):
    problem = Problem([700, 1, 128, 129], sizes=(size, size), **options)
    problem.tensors["query"] /= 4
    problem.check(dtype, "cuda")


@pytest.mark.parametrize(
    ("capability", "dtype", "options", "kernel"),
    [
        (90, torch.bfloat16, {}, "flash"),
        (80, torch.float16, {"band": Band(2, 0, 4), "sinks": True}, "flash"),
        (90, torch.float16, {"sizes": (20, 12)}, "flash"),
        (90, torch.float16, {"queries": [0, 3, 0], "keys": [2, 5, 0]}, "flash"),
        (90, torch.float16, {"sizes": (200, 200)}, "flash"),
        (89, torch.float16, {"sizes": (256, 256)}, "flash"),
        (89, torch.float16, {"sizes": (200, 200)}, "efficient"),
        (90, torch.float16, {"sizes": (264, 264)}, "efficient"),
        (90, torch.float16, {"sizes": (8, 12)}, "efficient"),
        (90, torch.float32, {"band": CAUSAL}, "efficient"),
        (90, torch.float32, {"band": CAUSAL, "keys": [6, 4, 9, 8]}, "efficient"),
        (90, torch.float32, {"keys": [2, 4, 3, 1]}, "efficient"),
        (90, torch.float32, {"band": Band(8, 0)}, "efficient"),
        (75, torch.float16, {}, "efficient"),
        (75, torch.bfloat16, {}, None),
        (90, torch.float64, {}, None),
        (90, torch.float32, {"band": Band(7, 0)}, None),
        (90, torch.float32, {"band": CAUSAL, "keys": [2, 4, 3, 1]}, None),
        (90, torch.float32, {"sinks": True}, None),
        (90, torch.float32, {"queries": [64] + [1] * 15}, None),
        (90, torch.float16, {"softcap": 2.0}, None),
        (90, torch.float16, {"bias": True}, None),
        (90, torch.float16, {"keys": [2, 0, 3, 1]}, None),
    ],
)
def test_each_call_gets_the_fastest_exact_kernel(gpu, capability, dtype, options, kernel):
    gpu.capability = capability
    Problem(**{"queries": LENGTHS} | options).check(dtype)
    assert gpu.calls == ([kernel, f"{kernel} backward"] if kernel else [])


def test_kernels_that_the_user_turned_off_stay_off(gpu):
    backends = torch.nn.attention.SDPBackend
    with torch.nn.attention.sdpa_kernel(backends.EFFICIENT_ATTENTION):
        Problem(LENGTHS).check(torch.float16, backward=False)
    with torch.nn.attention.sdpa_kernel(backends.MATH):
        Problem(LENGTHS).check(torch.float16, backward=False)
    assert gpu.calls == ["efficient"]


def test_more_sequences_than_a_grid_holds(device):
    tokens = torch.randn(2**16, 1, 8, dtype=torch.float16, device=device)
    torch.testing.assert_close(varlen_attention(tokens, tokens, tokens, Layout.uniform(2**16, 1)), tokens)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_views_that_kernels_cannot_read_are_copied(device, dtype):
    layout, buffer = Layout.of(LENGTHS), torch.randn(19, 2, 33).to(device, dtype)
    views = buffer[..., 1:9], buffer[..., :16:2], buffer.view(-1)[3:307].view(2, 19, 8).transpose(0, 1)
    expected = varlen_attention(*(view.contiguous() for view in views), layout)
    torch.testing.assert_close(varlen_attention(*views, layout), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("sinks", [False, True])
def test_backward_drops_what_forward_dropped(device, dtype, sinks):
    # With one-hot values the output is the weights, and the values' gradient is their sum over the queries.
    query = torch.randn(16, 2, 8).to(device, dtype)
    value = torch.eye(8).repeat(2, 1)[:, None].repeat(1, 2, 1).to(device, dtype).requires_grad_()
    options = {"dropout": 0.5, "sinks": query[0, :, 0] if sinks else None}
    weights = varlen_attention(query / 4, query, value, Layout.of([8, 8]), **options)
    weights.sum().backward()
    assert 0.3 < (weights == 0).float().mean() < 0.7
    expected = weights.view(2, 8, 2, 8).sum(1).mT.reshape(16, 2)
    torch.testing.assert_close(value.grad[..., 0], expected, rtol=0, atol=1e-2)


PACKAGES = {"2": stand_ins.flash_attn_2, "3": stand_ins.flash_attn_3, "4": stand_ins.flash_attn_4}


@pytest.mark.parametrize("version", PACKAGES)
def test_packages_are_called_by_their_signatures(gpu, version):
    kernel = FlashKernel(PACKAGES[version])
    for seed in range(25):
        problem = Problem.random(seed, 1, bias=False, sinks=False)
        problem.band = problem.band._replace(chunk=None)
        problem.check(torch.float16, preferred=kernel)
    assert gpu.calls == [version] * 25


@pytest.mark.parametrize(("version", "takes_sinks"), [("2", False), ("3", True), ("4", True)])
def test_packages_get_sinks_only_where_they_are_exact(gpu, version, takes_sinks):
    problem, kernel = Problem(LENGTHS, band=CAUSAL, sinks=True), FlashKernel(PACKAGES[version])
    problem.check(torch.bfloat16, backward=False, preferred=kernel)
    problem.check(torch.float16, backward=False, preferred=kernel)
    problem.check(torch.bfloat16, preferred=kernel)
    assert gpu.calls == [version if takes_sinks else "flash", "flash", "flash", "flash backward"]


@pytest.mark.parametrize(("version", "softcap", "calls"), [("2", None, ["2"]), ("2", 2.0, []), ("3", None, ["flash"])])
def test_dropout_is_never_left_out(gpu, version, softcap, calls):
    ones, kernel = torch.ones(19, 2, 8, dtype=torch.float16), FlashKernel(PACKAGES[version])
    output = varlen_attention(ones, ones, ones, Layout.of(LENGTHS), dropout=0.5, softcap=softcap, preferred=kernel)
    assert gpu.calls == calls and output.std() > 0.1


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a flash_attn package with the given source on the path, in front of a real one."""

    def install(source, file="__init__.py"):
        (tmp_path / "flash_attn").mkdir()
        (tmp_path / "flash_attn" / file).write_text(f"from tests.attention.stand_ins import flash_attn_2\n{source}")
        monkeypatch.syspath_prepend(tmp_path)

    monkeypatch.delitem(sys.modules, "flash_attn", raising=False)
    yield install
    sys.modules.pop("flash_attn", None)


def test_an_installed_package_is_checked_once_and_used(gpu, install):
    install("flash_attn_varlen_func = flash_attn_2")
    problem, state = Problem(LENGTHS, band=Band(3, 0), softcap=2.0), torch.get_rng_state()
    problem.check(torch.bfloat16)
    assert "flash backward" in gpu.calls and torch.equal(state, torch.get_rng_state())
    gpu.calls.clear()
    problem.check(torch.bfloat16)
    assert gpu.calls == ["2"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("where", ["inference", "autocast", "checkpoint"])
def test_the_check_passes_wherever_it_first_runs(gpu, install, where):
    install("flash_attn_varlen_func = flash_attn_2")
    tokens = torch.randn(19, 2, 8, dtype=torch.bfloat16, requires_grad=True)
    arguments = tokens, tokens, tokens, Layout.of(LENGTHS)
    if where == "checkpoint":
        checkpoint(varlen_attention, *arguments, use_reentrant=False).sum().backward()
    else:
        with torch.inference_mode() if where == "inference" else torch.autocast("cpu"):
            varlen_attention(*arguments)
    assert gpu.calls[-1] == "2"


WRAPPED = """
import functools
@functools.wraps(flash_attn_2)
def flash_attn_varlen_func(*args, **kwargs):
    output = flash_attn_2(*args, **kwargs)
    """
FAULTS = {
    "import": "raise ImportError('undefined symbol')",
    "attribute": "import torch; torch.a_function_of_another_version",
    "launch": WRAPPED + "raise RuntimeError('no kernel image is available')",
    "garbage": WRAPPED + "return output.flip(0)",
    "nan": WRAPPED + "return output * float('nan')",
    "gradient": WRAPPED + "return 2 * output - output.detach()",
    "window": WRAPPED + "return flash_attn_2(*args, **kwargs | {'window_size': (-1, -1)})",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_package_gives_way_with_one_warning(gpu, install, fault):
    install(FAULTS[fault])
    with pytest.warns(UserWarning, match="flash-attn is installed but") as warned:
        for _ in range(2):
            gpu.calls.clear()
            Problem(LENGTHS, band=Band(3, 0)).check(torch.float16)
    assert len(warned) == 1 and gpu.calls == ["flash", "flash backward"]


@pytest.mark.filterwarnings("error")
@pytest.mark.skipif(importlib.util.find_spec("flash_attn") is not None, reason="the real package would be found")
def test_the_namespace_of_flash_attention_4_is_not_a_broken_package(gpu, install):
    install("", "cute.py")
    Problem(LENGTHS).check(torch.float16)
    assert gpu.calls == ["flash", "flash backward"]


@on_cuda
def test_the_real_package_passes_its_check():
    pytest.importorskip("flash_attn.flash_attn_interface")
    assert flash._checked_flash_attn(torch.device("cuda", 0)) is not None
