"""Every branch of the CPU's routes against `F.linear`, on any x86 processor."""

import itertools
import random
from functools import partial

import pytest
import torch
import torch._dynamo.testing
import torch.nn.functional as F

from hf_nested.kernels import cpu_matmul
from hf_nested.kernels.cpu import compiled_kernels
from hf_nested.kernels.cpu_matmul import blocked_linear, onednn_linear

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def _small_thresholds(monkeypatch):
    limits = {"ONEDNN_SMALLEST": 4, "LARGE_WEIGHT": 50, "SWAPPED_ROWS": range(2, 6), "GRAPH_WEIGHT": 1}
    limits |= {"CONVOLVED_ROWS": 9, "UNPACKED_WEIGHT": 100, "BLOCK": 4, "BLOCKED_WEIGHT": 1, "OWN_SMALLEST": 1}
    for name, value in limits.items():
        monkeypatch.setattr(cpu_matmul, name, value)


def laid_out(chance, *shape):
    """Dense, transposed, with gaps or repeated."""
    return chance.choice(
        [
            lambda: torch.randn(shape),
            lambda: torch.randn(shape[::-1]).permute(*range(len(shape))[::-1]),
            lambda: torch.randn(*shape[:-1], shape[-1] + 3)[..., 1:-2],
            lambda: torch.randn(1, *shape[1:]).expand(shape),
        ]
    )()


def operands(seed):
    chance = random.Random(seed)
    features, outputs = chance.choices([1, 3, 16, 33, 64], k=2)
    batch = chance.choice([(), (0,), (1,), (4,), (7,), (40,), (1, 3), (2, 9)])
    bias = [laid_out(chance, outputs)] if chance.random() < 0.5 else []
    return [laid_out(chance, *batch, features), laid_out(chance, outputs, features), *bias]


def results(linear, inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = linear(*inputs).mul_(2)  # as an activation may
    grads = torch.autograd.grad(output.sin().sum(), inputs)
    return output, *grads


@pytest.mark.parametrize("linear", [onednn_linear, blocked_linear])
def test_random_products(linear):
    for seed in range(400):
        inputs = operands(seed)
        with torch.no_grad():
            output = linear(*inputs)
        assert output.is_contiguous()
        torch.testing.assert_close(output, F.linear(*inputs), rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(results(linear, inputs), results(F.linear, inputs), rtol=1e-3, atol=1e-3)


@pytest.mark.skipif(not compiled_kernels(), reason="needs Numba")
@pytest.mark.parametrize("linear", [onednn_linear, blocked_linear])
def test_our_own_kernels(linear):
    few, many = itertools.product([1, 2, 5, 32], [1, 2, 7, 130]), itertools.product([33, 40, 131], [32, 64, 160])
    for (rows, outputs), features in itertools.product([*few, *many], [32, 96]):
        inputs = torch.randn(rows, features), torch.randn(outputs, features), torch.randn(outputs)
        with torch.no_grad(), torch.profiler.profile() as profile:
            output = linear(*inputs)
        assert not any("linear" in event.name or "mm" in event.name for event in profile.events())
        torch.testing.assert_close(output, F.linear(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("linear", [onednn_linear, blocked_linear])
@pytest.mark.parametrize(("features", "outputs"), [(32, 8), (64, 7)])
def test_shapes_that_do_not_fit_raise(linear, features, outputs):
    with torch.no_grad(), pytest.raises(RuntimeError):
        linear(torch.randn(2, features), torch.randn(8, 64), torch.randn(outputs))


def test_a_gradient_of_a_gradient():
    def penalty(linear, input, weight):
        (grad,) = torch.autograd.grad(linear(input, weight).tanh().sum(), input, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), weight)

    inputs = torch.randn(12, 16, requires_grad=True), torch.randn(9, 16, requires_grad=True)
    torch.testing.assert_close(penalty(onednn_linear, *inputs), penalty(F.linear, *inputs), rtol=1e-4, atol=1e-3)


def test_one_graph_takes_the_route_for_any_rows():
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda *x: onednn_linear(*x) + 0, backend=counter, fullgraph=True, dynamic=True)
    weight, bias = torch.randn(33, 16), torch.randn(33)
    for rows in (3, 7, 40):
        inputs = torch.randn(rows, 16), weight, bias
        torch.testing.assert_close(results(compiled, inputs), results(F.linear, inputs), rtol=1e-3, atol=1e-3)
    assert len(counter.graphs) == 1 and "hf_nested.linear" in counter.graphs[0].code


def test_an_exported_graph_needs_only_torch():
    class Layer(torch.nn.Linear):
        def forward(self, input):
            return onednn_linear(input, self.weight, self.bias)

    assert "hf_nested" not in torch.export.export(Layer(16, 33), (torch.randn(4, 16),)).graph_module.code


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_any_number_of_threads_shares_a_product(threads, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    for rows, outputs in itertools.product([1, 3, 33, 100], [2, 32, 192]):
        inputs = torch.randn(rows, 64), torch.randn(outputs, 64), torch.randn(outputs)
        with torch.no_grad():
            torch.testing.assert_close(onednn_linear(*inputs), F.linear(*inputs), rtol=1e-4, atol=1e-4)
