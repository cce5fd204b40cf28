"""`pad` and `unpad` against a plain loop over the members."""

import math
import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from hf_nested.kernels import pad, supports, unpad


def make_layout(sizes, starts=None, device="cpu", dims=None):
    sizes = torch.tensor(sizes, dtype=torch.int64, device=device).reshape(len(sizes), dims or len(sizes[0]))
    offsets = F.pad(sizes.prod(1).cumsum(0), (1, 0))
    return sizes, offsets, None if starts is None else torch.tensor(starts, dtype=torch.int64, device=device)


def random_layout(rng, dims, device):
    longest = [40, 9, 5][dims - 1]
    sizes = [[rng.randint(0, longest) for _ in range(dims)] for _ in range(rng.randint(1, 6))]
    extent = [max(column) + rng.choice([0, 0, 2]) for column in zip(*sizes)]
    starts = [rng.randint(0, extent[0] - size[0]) for size in sizes] if rng.random() < 0.5 else None
    return make_layout(sizes, starts, device), extent


def random_bits(shape, dtype, device):
    """Every bit pattern, signalling NaNs included."""
    count = math.prod(shape) * dtype.itemsize
    data = torch.randint(2 if dtype == torch.bool else 256, (max(count, 16),), dtype=torch.uint8)
    return data.to(device)[:count].view(dtype).view(shape)


def windows(sizes, offsets, starts):
    """For each member: its shape, its rows when packed, and its place when padded."""
    offsets = offsets.tolist()
    starts = [0] * len(sizes) if starts is None else starts.tolist()
    for n, (size, start) in enumerate(zip(sizes.tolist(), starts)):
        yield size, slice(offsets[n], offsets[n + 1]), (n, slice(start, start + size[0]), *map(slice, size[1:]))


def loop_pad(values, layout, extent, fill):
    padded = torch.full((len(layout[0]), *extent, values.shape[1]), fill, dtype=values.dtype).to(values.device)
    for size, rows, place in windows(*layout):
        padded[place] = values[rows].reshape(*size, values.shape[1])
    return padded


def loop_unpad(padded, layout):
    members = [padded[place].flatten(0, -2) for _, _, place in windows(*layout)]
    return torch.cat([padded.new_empty(0, padded.shape[-1]), *members])


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype, actual.device) == (expected.shape, expected.dtype, expected.device)
    assert actual.is_contiguous()
    if actual.numel():
        assert torch.equal(actual.flatten().view(torch.uint8), expected.flatten().view(torch.uint8))


def check(values, layout, extent, fill=7):
    padded = loop_pad(values, layout, extent, fill)
    assert_same_bits(pad(values, *layout, extent, fill), padded)
    assert_same_bits(unpad(padded, *layout, len(values)), values.contiguous())


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("case", range(6))
def test_random_structures(device, dims, case):
    rng = random.Random(10 * case + dims)
    layout, extent = random_layout(rng, dims, device)
    dtype = rng.choice([torch.uint8, torch.bfloat16, torch.float32, torch.int64])
    values = random_bits((int(layout[1][-1]), rng.choice([1, 2, 3, 8, 20, 24])), dtype, device)
    check(values, layout, extent)


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        (torch.bool, True),
        (torch.uint8, 255),
        (torch.int8, -128),
        (torch.int16, -100),
        (torch.int32, -(2**31)),
        (torch.int64, -(2**63)),
        (torch.int64, 2**63 - 1),
        (torch.int64, 2**31 + 5),
        (torch.uint64, 2**64 - 1),
        (torch.float8_e4m3fn, -448.0),
        (torch.float8_e5m2, -math.inf),
        (torch.float16, math.nan),
        (torch.bfloat16, -math.inf),
        (torch.float32, -0.0),
        (torch.float64, 0.1),
        (torch.complex64, 1 - 2j),
        (torch.complex128, complex(-0.0, 0.1)),
    ],
    ids=str,
)
def test_dtypes_and_fills_are_exact(device, dtype, fill):
    for features in (1, 16):
        check(random_bits((5, features), dtype, device), make_layout([[2], [3]], device=device), [4], fill)


@pytest.mark.parametrize("features", [257, 1280])
def test_rows_wider_than_a_tile(device, features):
    check(random_bits((11, features), torch.bfloat16, device), make_layout([[2], [9]], [3, 0], device), [9])


@pytest.mark.parametrize(
    "lengths",
    [[2100] + [2] * 3, [0, 0, 1024, 0, 0, 1023, 1, 0, 1, 0], [n % 3 for n in range(1500)]],
    ids=["uneven", "boundaries on tile edges", "many members in a tile"],
)
def test_tiles_and_members_do_not_line_up(device, lengths):
    values = torch.arange(sum(lengths), device=device)[:, None]
    check(values, make_layout([[length] for length in lengths], device=device), [max(lengths)], -1)


@pytest.mark.parametrize(
    ("sizes", "extent", "features"),
    [([], [3], 2), ([[0], [0]], [3], 2), ([[0], [0]], [0], 2), ([[2], [1]], [2], 0), ([[2, 0], [0, 3]], [2, 3], 1)],
)
def test_empty(device, sizes, extent, features):
    layout = make_layout(sizes, device=device, dims=len(extent))
    check(torch.ones(int(layout[1][-1]), features, device=device), layout, extent)


VIEWS = {
    "misaligned": lambda new, shape: new(math.prod(shape) + 1)[1:].view(shape),
    "feature slice": lambda new, shape: new(*shape[:-1], shape[-1] + 2)[..., : shape[-1]],
    "feature step": lambda new, shape: new(*shape[:-1], shape[-1] * 2)[..., ::2],
    "transposed": lambda new, shape: new(shape[1], shape[0], *shape[2:]).transpose(0, 1),
    "expanded": lambda new, shape: new(1, *shape[1:]).expand(shape),
    "conjugate": lambda new, shape: torch.complex(new(shape), new(shape)).conj(),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views(device, view):
    def new(*shape):
        return torch.randn(*shape, device=device)

    layout = make_layout([[2, 3, 1], [1, 2, 2]], [1, 0], device)
    layout = [torch.stack([index, -index], -1)[..., 0] for index in layout]
    values, padded = view(new, (10, 8)), view(new, (2, 3, 3, 2, 8))
    assert_same_bits(pad(values, *layout, [3, 3, 2], 7), loop_pad(values, layout, [3, 3, 2], 7))
    assert_same_bits(unpad(padded, *layout, 10), loop_unpad(padded, layout))


def test_rows_outside_a_buffer_are_left_alone(device):
    layout = make_layout([[3], [2]], device=device)
    data = torch.arange(1, 9, device=device)[:, None]
    assert pad(data[:4], *layout, [3], -1).flatten().tolist() == [1, 2, 3, 4, -1, -1]
    assert pad(data[:5], *layout, [2], -1).flatten().tolist() == [1, 2, 4, 5]
    assert unpad(data[:4].view(2, 2, 1), *layout, 5).flatten().tolist() == [1, 2, 0, 3, 4]
    assert unpad(data.view(2, 4, 1), *layout, 7).flatten().tolist() == [1, 2, 3, 5, 6, 0, 0]


def test_members_over_2_to_the_31_rows(device):
    side = 2**16
    layout = make_layout([[2, 3]], [side - 2], device)
    padded = torch.arange(side, device=device).view(1, side, 1, 1).expand(1, side, side, 1)
    assert_same_bits(unpad(padded, *layout, 6), loop_unpad(padded, layout))

    values = torch.ones(1, 1, dtype=torch.int64, device=device).expand(side * side + 1, 1)
    layout = make_layout([[side, side], [1, 1]], device=device)
    assert pad(values, *layout, [1, 2], 0).flatten().tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_gradients(device, dims):
    layout, extent = random_layout(random.Random(dims + 4), dims, device)
    values = torch.randn(int(layout[1][-1]), 3, device=device, requires_grad=True)
    padded = torch.randn(len(layout[0]), *extent, 3, device=device, requires_grad=True)
    assert values.numel()
    for source, actual, expected in (
        (values, pad(values, *layout, extent, 7), loop_pad(values, layout, extent, 7)),
        (padded, unpad(padded, *layout, len(values)), loop_unpad(padded, layout)),
    ):
        upstream = torch.randn_like(actual, requires_grad=True)
        first = [torch.autograd.grad(out, source, upstream, create_graph=True)[0] for out in (actual, expected)]
        assert torch.equal(*first)
        assert torch.equal(*(torch.autograd.grad(grad, upstream, source)[0] for grad in first))


@pytest.mark.parametrize(("sizes", "starts", "extent"), [([[2], [4]], [2, 0], [4]), ([[2, 2], [1, 2]], None, [3, 2])])
def test_opcheck(device, sizes, starts, extent):
    layout = make_layout(sizes, starts, device)
    values = torch.randn(6, 4, device=device, requires_grad=True)
    padded = torch.randn(2, *extent, 4, device=device, requires_grad=True)
    torch.library.opcheck(torch.ops.hf_nested.pad.default, (values, *layout, extent, -1.5))
    torch.library.opcheck(torch.ops.hf_nested.unpad.default, (padded, *layout, 6))


def test_one_graph_serves_every_batch(device):
    def round_trip(values, layout, length):
        padded = pad(values, *layout, [length], -math.inf)
        return unpad(padded * 2, *layout, values.shape[0]), supports(values, 1)

    compiled = torch.compile(round_trip, backend="aot_eager", fullgraph=True, dynamic=True)
    for stance, lengths in (("default", [4, 5]), ("fail_on_recompile", [1, 7, 2, 0, 3])):
        values = torch.randn(sum(lengths), 6, device=device)
        with torch.compiler.set_stance(stance):
            doubled, supported = compiled(values, make_layout([[n] for n in lengths], device=device), max(lengths))
        assert torch.equal(doubled, values * 2)
        assert supported == (device == "cuda")


def test_supports(device):
    tensor = torch.empty(0, device=device)
    assert [dims for dims in range(5) if supports(tensor, dims)] == ([1, 2, 3] if device == "cuda" else [])


def test_bad_arguments_are_named():
    sizes, offsets, starts = make_layout([[2], [1]], [0, 1])
    values = torch.ones(3, 2)
    with pytest.raises(ValueError, match=r"values .* got \(6,\)"):
        pad(values.flatten(), sizes, offsets, starts, [2], 0)
    with pytest.raises(ValueError, match="1 to 3 ragged dimensions"):
        pad(values, sizes, offsets, starts, [2] * 4, 0)
    with pytest.raises(ValueError, match=r"offsets .* got torch\.int32"):
        pad(values, sizes, offsets.int(), starts, [2], 0)
    with pytest.raises(ValueError, match=r"starts .* got .* \(1,\)"):
        pad(values, sizes, offsets, starts[:1], [2], 0)
    with pytest.raises(ValueError, match=r"sizes .* \(3, 1\)"):
        unpad(torch.ones(3, 2, 2), sizes, offsets, starts, 3)


def test_imports_without_triton(pytestconfig):
    code = "import sys; sys.modules['triton'] = None; import hf_nested.kernels"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=pytestconfig.rootpath)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("lengths", "features"),
    [([4096] + [16] * 255, 128), ([n % 7 for n in range(100_000)], 48), ([2**20 + 3, 2**20], 1024), ([2**31 + 3], 1)],
    ids=["uneven", "100,000 members", "over 2^31 elements", "over 2^31 rows"],
)
def test_large_batches(lengths, features):
    pytest.importorskip("triton")
    if torch.cuda.mem_get_info()[0] < 6 * len(lengths) * max(lengths) * features:
        pytest.skip("needs more GPU memory")
    values = torch.randint(256, (sum(lengths), features), dtype=torch.uint8, device="cuda")
    check(values, make_layout([[length] for length in lengths], device="cuda"), [max(lengths)])
