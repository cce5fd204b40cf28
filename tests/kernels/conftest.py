import importlib.util
import sys

import pytest
import torch

KERNELS = ("hf_nested.kernels.padding_triton", "hf_nested.kernels.decode_triton")


@pytest.fixture
def load_kernels(monkeypatch):
    """Give one test its own copy of the kernels. Triton reads TRITON_INTERPRET only while it defines them."""
    pytest.importorskip("triton")

    def load(interpret):
        for name in KERNELS:
            monkeypatch.delitem(sys.modules, name, raising=False)
            spec = importlib.util.find_spec(name)
            module = importlib.util.module_from_spec(spec)
            with monkeypatch.context() as scope:
                scope.setenv("TRITON_INTERPRET", str(int(interpret)))
                spec.loader.exec_module(module)
            monkeypatch.setitem(sys.modules, name, module)

    return load


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, load_kernels):
    """Triton's interpreter on the CPU, and the real kernels on a GPU."""
    if request.param == "cpu":
        load_kernels(interpret=True)
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param
