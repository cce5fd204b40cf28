"""Our own kernel for inference on a CPU, and the limits of what it computes exactly."""

from __future__ import annotations

from torch import Tensor

from ..kernels.cpu import kernels_for
from .call import Call

# With fewer queries in a sequence, on average, most lanes of the kernel's vectors are idle.
FEWEST_QUERIES = 4


class CpuFlash:
    """It needs Numba, and has no backward pass."""

    def accepts(self, call: Call) -> bool:
        is_plain = call.softcap is call.sinks is call.bias is None and not call.dropout
        if not is_plain or call.queries.total < FEWEST_QUERIES * call.queries.count:
            return False
        kernels = kernels_for(call.query, call.key, call.value)
        return kernels is not None and kernels.attention.fits(call.query, call.key, call.value)

    def __call__(self, call: Call) -> Tensor:
        offsets = call.queries.offsets(call.query.device), call.keys.offsets(call.query.device)
        return kernels_for().attention.launch(call.query, call.key, call.value, offsets, call.band[:2], call.scale)
