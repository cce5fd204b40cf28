"""Compiling a kernel, and running it on torch's threads. Numba's own would compete with those, which spin when idle."""

from __future__ import annotations

import ctypes
import hashlib
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numba import carray, cfunc, types
from numba.extending import register_jitable

from .vectors import LANES

inline = register_jitable(error_model="numpy", forceinline=True)

_parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for  # of torch's stable C interface
_parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))


def integers(names: str) -> list[tuple[str, Any]]:
    return [(name, np.int64) for name in names.split()]


class Kernel:
    """Calls `share(job, thread)` on each thread. The job is a record of `threads` and `fields`, as numpy gives them."""

    def __init__(self, share: Callable[[Any, int], None], fields: list[tuple[str, Any]]) -> None:
        record = np.dtype(integers("threads") + fields)

        def work(begin: int, end: int, address: Any) -> None:
            for thread in range(begin, end):
                share(carray(address, 1, record)[0], thread)

        # Numba names its cache after the function, and by itself notices changes to this file alone.
        work.__qualname__ = f"{share.__name__}_{LANES}_{hashlib.sha256(_SOURCES).hexdigest()[:16]}"
        signature = types.void(types.int64, types.int64, types.voidptr)
        try:
            self.work = cfunc(signature, error_model="numpy", cache=True)(work)
        except Exception:  # there is nowhere to keep it, or what was kept is damaged
            self.work = cfunc(signature, error_model="numpy")(work)
        self.pack = struct.Struct(_format(record)).pack

    def __call__(self, *values: float) -> None:
        threads = torch.get_num_threads()
        if _parallel_for(0, threads, 1, self.work.address, self.pack(threads, *values)):
            raise RuntimeError("torch could not run a kernel on its threads")


def _format(field: np.dtype) -> str:
    return "".join(_format(field[name]) for name in field.names) if field.names else field.char
