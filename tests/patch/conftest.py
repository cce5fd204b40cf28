import pytest


@pytest.fixture
def torch_matmul(monkeypatch):
    """So that `tiny.Watch` sees every product, on any processor."""
    monkeypatch.setenv("HF_NESTED_CPU_MATMUL", "torch")
