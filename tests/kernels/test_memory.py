"""Buffers on huge pages hold what ordinary ones would."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from hf_nested import as_nested_tensor


@pytest.mark.parametrize("with_gradient", [None, 0, 2])
def test_a_large_batch_is_made_padded_and_unpadded(with_gradient):
    members = [torch.randn(n, 4096, requires_grad=index == with_gradient) for index, n in enumerate((1100, 3, 1000))]
    nested = as_nested_tensor(members)
    padded = nested.to_padded_tensor(-1.0)
    assert torch.equal(padded, pad_sequence(members, True, -1.0))
    values = nested.nested_like(padded).values()
    assert torch.equal(values, torch.cat(members)) and values.requires_grad == (with_gradient is not None)
