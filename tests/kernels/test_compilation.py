"""What the kernels compile to. Launches go through Triton's own specialisation, and stop short of the GPU."""

import re
import subprocess
from types import SimpleNamespace

import pytest
import torch

from hf_nested.kernels import decode, pad, unpad

triton = pytest.importorskip("triton")


@pytest.fixture
def target(load_kernels, monkeypatch):
    """A function that chooses the architecture, and returns the list to which launches add their compiled kernels."""
    load_kernels(interpret=False)
    kernels = []
    run = triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernels.append(run(self, *args, warmup=True, **kwargs))

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)

    def target(arch):
        driver = SimpleNamespace(
            get_current_device=lambda: arch,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", arch, 32),
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        kernels.clear()
        return kernels

    return target


def assert_no_spills(kernel, folder):
    cubin = folder / "kernel.cubin"
    cubin.write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    assert "STACK:0 " in usage and "LOCAL:0 " in usage, usage


@pytest.fixture
def build(target):
    """A function from a batch's shape to the compiled `pad` and `unpad` kernels that it would launch."""

    def build(arch, dtype, features, extent, left=False, count=2, total=3, fill=0):
        kernels = target(arch)
        index = torch.zeros(count + 1, dtype=torch.int64)
        starts = index[count % 2 :][:count] if left else None  # Its alignment varies with the count.
        layout = torch.zeros(count, len(extent), dtype=torch.int64), index, starts
        padded = pad(torch.empty(1, features, dtype=dtype).expand(total, -1), *layout, extent, fill)
        unpad(padded, *layout, total)
        return kernels[-2:]

    return build


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "features", "extent", "left", "total"),
    [
        pytest.param(torch.bfloat16, 4096, [4], False, 3, id="16-byte vectors"),
        pytest.param(torch.float32, 12, [4, 4, 4], True, 3, id="16-byte vectors, narrow rows"),
        pytest.param(torch.int64, 1, [4], True, 3, id="8-byte words"),
        pytest.param(torch.int64, 13, [4, 4, 4], True, 3, id="8-byte words, most coordinates"),
        pytest.param(torch.float32, 3, [4, 4], False, 3, id="4-byte words"),
        pytest.param(torch.bfloat16, 50257, [4], False, 3, id="2-byte words"),
        pytest.param(torch.bool, 1, [4, 4, 4], True, 2**31, id="bytes, 64-bit positions"),
    ],
)
def test_variants_are_vectorised_and_do_not_spill(build, tmp_path, arch, dtype, features, extent, left, total):
    for kernel in build(arch, dtype, features, extent, left, total=total):
        assert_no_spills(kernel, tmp_path)
        if features * dtype.itemsize % 16 == 0:
            stores = re.findall(r"st\.global\S*", kernel.asm["ptx"])
            wide_loads = re.findall(r"ld\.global\.(?:v2\.b64|v4\.b32)", kernel.asm["ptx"])
            assert set(stores) <= {"st.global.v2.b64", "st.global.v4.b32"}
            assert len(wide_loads) == len(stores) > 0
        if total < 2**31:
            assert len(re.findall(r"(?:div|rem)\.[su]64", kernel.asm["ptx"])) <= 1


def test_new_batches_do_not_recompile(build):
    batches = [(1, 1, 1, 0), (2, 16, 32, 1), (16, 7, 5, -100), (33, 100, 999, 2**40)]
    built = [build(90, torch.int64, 1, [length], True, count, total, fill) for count, length, total, fill in batches]
    assert all(kernels == built[0] for kernels in built)


def launch_decode(dtype, heads, key_heads, size, extras=False, count=2, width=300, slots=5):
    query, pool = torch.empty(count, heads, size, dtype=dtype), torch.empty(slots, key_heads, size, dtype=dtype)
    table, ranges = torch.zeros(count, width, dtype=torch.int32), torch.zeros(3, count, dtype=torch.int32)
    options = (30.0, query[0, :, 0], torch.empty(heads, count, width, dtype=dtype)) if extras else (None,) * 3
    decode.attend(query, pool, pool, table, *ranges, 0.1, *options)


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "heads", "key_heads", "size", "extras"),
    [
        (torch.bfloat16, 32, 8, 128, False),
        (torch.float16, 71, 1, 80, True),
        (torch.bfloat16, 8, 4, 256, True),
        (torch.float32, 9, 3, 64, False),
        (torch.float32, 8, 4, 256, True),
    ],
)
def test_decoding_is_vectorised_and_does_not_spill(target, tmp_path, arch, dtype, heads, key_heads, size, extras):
    kernels = target(arch)
    launch_decode(dtype, heads, key_heads, size, extras)
    attend, merge = kernels
    assert_no_spills(attend, tmp_path)
    assert_no_spills(merge, tmp_path)
    assert attend.metadata.shared <= 99 * 1024  # what consumer cards have
    assert re.search(r"cp\.async\.cg\.shared\.global.*0x10", attend.asm["ptx"]), "keys arrive ahead, 16 bytes a load"
    assert ("mma.sync" in attend.asm["ptx"]) == (dtype != torch.float32)


def test_growing_sequences_do_not_recompile(target):
    kernels = target(90)
    for count, width, slots in [(2, 300, 5), (1, 256, 16), (16, 4001, 1), (7, 1024, 100)]:
        launch_decode(torch.bfloat16, 32, 8, 128, count=count, width=width, slots=slots)
    assert kernels == kernels[:2] * 4
