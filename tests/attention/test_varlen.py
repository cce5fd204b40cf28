"""`varlen_attention` on torch's dense kernels, against a loop over the sequences."""

import pytest
import torch

from hf_nested.attention import CAUSAL, FULL, Band, blocks, varlen, varlen_attention
from hf_nested.tensor import Layout
from tests.attention.reference import Problem


@pytest.fixture(autouse=True)
def _only_dense_kernels(monkeypatch):
    monkeypatch.setattr(varlen, "BACKENDS", varlen.BACKENDS[-1:])


@pytest.fixture(params=["in place", "gathered", "small tiles"])
def route(request, monkeypatch):
    monkeypatch.setitem(blocks.CALL_COST, "cpu", 0 if request.param == "in place" else 3_000)
    if request.param == "small tiles":
        for name, value in {
            "TILE": 4,
            "WIDE_TILE": 7,
            "KEPT_KEYS": 6,
            "TILED_CAUSAL": range(8, 30),
            "LANES": 8,
        }.items():
            monkeypatch.setattr(blocks, name, value)


@pytest.mark.parametrize("shortest", [0, 1])
def test_random_problems(route, shortest):
    for seed in range(100):
        Problem.random(seed, shortest).check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_dtypes(dtype):
    for seed in range(20):
        Problem.random(seed, 1).check(dtype)


@pytest.mark.parametrize("band", [FULL, CAUSAL, Band(130, 0), Band(5, 5), Band(None, 0, 100)])
@pytest.mark.parametrize("keys", [None, [300, 127, 530, 2]])
def test_sequences_longer_than_a_tile(band, keys):
    Problem([257, 128, 129, 1], keys, band, heads=(2, 1)).check()


@pytest.mark.parametrize("band", [Band(3, 0), Band(3, 3), Band(None, 0, 4)])
def test_lengths_around_the_window(route, band):
    Problem([3, 4, 5, 8, 9], band=band).check()
    for length in (3, 4, 5):
        Problem([length], band=band).check()


@pytest.mark.parametrize(("queries", "keys"), [([0, 0], None), ([0, 0], [2, 1]), ([2, 1], [0, 0]), ([2, 0], [0, 3])])
def test_no_query_meets_a_key(queries, keys):
    Problem(queries, keys, sinks=True, bias=True).check()


@pytest.mark.parametrize("keys", [None, [5, 6, 7, 5, 9, 4]])
@pytest.mark.parametrize("band", [FULL, CAUSAL, Band(1, 1)])
def test_a_nan_stays_in_its_sequence(route, keys, band):
    problem = Problem([3, 4, 2, 4, 3, 1], keys, band)
    clean = problem.ours(**problem.tensors)
    for name, tensor in problem.tensors.items():
        tensor.split(problem.queries if name == "query" else keys or problem.queries)[2].fill_(torch.nan)
    others = Layout.of(problem.queries).owners(clean.device) != 2
    assert torch.equal(problem.ours(**problem.tensors)[others], clean[others])


@pytest.mark.parametrize("keys", [None, [20 + n % 7 for n in range(64)]])
@pytest.mark.parametrize("band", [FULL, CAUSAL])
def test_many_short_sequences_share_a_few_calls(keys, band):
    problem = Problem([3 + n % 5 for n in range(64)], keys, band)
    with torch.profiler.profile() as profile:
        problem.ours(**problem.tensors)
    assert 1 <= sum(event.name == "aten::scaled_dot_product_attention" for event in profile.events()) <= 4


@pytest.mark.parametrize("options", [{}, {"softcap": 5.0}])
def test_dropout_drops_weights_and_keeps_their_mean(route, options):
    layout = Layout.of([40, 50, 45])
    zeros, ones = torch.zeros(layout.total, 4, 8), torch.ones(layout.total, 4, 8)
    output = varlen_attention(zeros, zeros, ones, layout, dropout=0.5, **options)
    assert abs(output.mean() - 1) < 0.05
    assert 0.1 < output.std() < 0.2


def test_autocast_and_a_precise_bias():
    problem = Problem([5, 3, 4], bias=True, band=CAUSAL)
    with torch.autocast("cpu", torch.bfloat16):
        assert problem.ours(**problem.tensors).dtype == torch.bfloat16
    expected = problem.looped(**problem.tensors)
    half = {name: tensor + 1000 if name == "bias" else tensor.bfloat16() for name, tensor in problem.tensors.items()}
    torch.testing.assert_close(problem.ours(**half).float(), expected, rtol=0, atol=0.03)


def test_a_layout_first_used_for_inference_can_train(route):
    layout, tokens = Layout.of([3, 5, 4, 0, 2]), torch.randn(14, 2, 8, requires_grad=True)
    with torch.inference_mode():
        varlen_attention(tokens, tokens, tokens, layout, band=Band(1, 1))
    varlen_attention(tokens, tokens, tokens, layout, band=Band(1, 1)).sum().backward()
    assert tokens.grad.abs().sum() > 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"queries": Layout.of([2, 2])}, "tokens"),
        ({"keys": Layout.of([9, -4])}, "negative"),
        ({"keys": Layout.of([5])}, "sequences"),
        ({"key": torch.ones(5, 3, 8)}, "key heads"),
        ({"sinks": torch.ones(2)}, "sinks"),
        ({"bias": torch.ones(4, 3, 2)}, "bias"),
        ({"bias": torch.ones(1, 4, 3, 3)}, "bias"),
        ({"band": Band(chunk=0)}, "chunk"),
        ({"band": Band(chunk=2), "bias": torch.ones(4, 3, 3)}, "not both"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        varlen_attention(**Problem([2, 3]).tensors | {"queries": Layout.of([2, 3])} | changes)
