"""Every operation equals a loop over members, in values and gradients.

Dimensions are counted from the end, so that one function serves a nested tensor and each of its members.
"""

import operator
import warnings

import pytest
import torch
import torch.nn.functional as F

from hf_nested import NestedTensor, nested_tensor
from hf_nested.tensor.ops import elementwise, segments
from tests.tensor.structures import SEQUENCES, STRUCTURES, WITH_FEATURES, Batch, assert_members, each

pytestmark = pytest.mark.filterwarnings(r"ignore:(var|std)\(\). degrees of freedom")


def table(**functions):
    return pytest.mark.parametrize("function", functions.values(), ids=functions)


def check(function, batch, *more_inputs):
    """Where torch refuses a member, the batch is refused too."""
    try:
        expected = each(function, batch.members)
    except (RuntimeError, IndexError):
        with pytest.raises((RuntimeError, IndexError, ValueError)):
            function(batch.nested)
        return False
    assert_members(function(batch.nested), expected, [batch.members, *more_inputs])
    return True


def check_everywhere(function, structures=STRUCTURES, *more_inputs):
    accepted = 0
    for structure in structures:
        try:
            accepted += check(function, Batch(structure), *more_inputs)
        except Exception as error:
            raise AssertionError(f"on {structure}: {error!r}") from error
    assert accepted > len(structures) / 2


def _arguments(name, x, y):
    """The first of some typical argument lists that torch's `name` takes."""
    function = next(getattr(space, name) for space in (torch.Tensor, F, torch.special, torch) if hasattr(space, name))
    for build in (
        lambda x, y: (x,),
        lambda x, y: (x, y),
        lambda x, y: (x, y, y * y),
        lambda x, y: (x, y.detach()),
        lambda x, y: (x.long().abs() + 2, y.long().abs() + 1),
        lambda x, y: ((x * 4).long(),),
        lambda x, y: (x, y > 0, 0.5),
        lambda x, y: (x, 0.25, 0.5),
        lambda x, y: (x.abs(), 1),
        lambda x, y: (x.detach(), y),
    ):
        try:
            result = function(*build(x, y))
            if torch.is_tensor(result) and result.requires_grad:
                result.sum().backward()
        except (TypeError, RuntimeError):
            continue
        if result is not NotImplemented:
            return lambda x, y: function(*build(x, y))
    return None


RANDOM = {"bernoulli", "empty_like", "rand_like", "randint_like", "randn_like", "dropout", "full_like"}


@pytest.mark.parametrize("structure", ["left padded", "regular between ragged"])
def test_every_elementwise_function(structure):
    operators = [f"__{prefix}{name}__" for name in elementwise.OPERATORS for prefix in ("", "r")]
    batch = Batch(structure)
    members, other = batch.another()
    for name in sorted({*elementwise.FUNCTIONS.split(), *operators} - RANDOM):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the deprecated argument lists among those tried
            function = _arguments(name, *(torch.rand(3, dtype=torch.float64, requires_grad=True) for _ in "xy"))
        assert function is not None, name
        assert_members(function(batch.nested, other), each(function, batch.members, members), batch.members + members)


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"]
)
def test_operators_reflected_and_in_place(name):
    plain, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")
    dtype = torch.float64 if name == "truediv" else torch.int64
    rows = [torch.tensor(row, dtype=dtype) for row in ([1, 2, 3], [4], [2, 1])]
    nested = nested_tensor(rows)
    for other in (3, torch.tensor(2), torch.tensor([2])):
        assert_members(plain(nested, other), [plain(row, other) for row in rows])
        assert_members(plain(other, nested), [plain(other, row) for row in rows])
    assert in_place(nested, nested_tensor(rows)) is nested
    assert_members(nested, [plain(row, row) for row in rows])


@table(
    scalar=lambda x: 2 - x / 3,
    where=lambda x: torch.where(x > 0, x, -2 * x),
    where_scalar=lambda x: torch.where(x > 0, 1.0, x),
    where_method=lambda x: x.where(x < 0, 0.0),
    masked_fill=lambda x: x.masked_fill(x < 0, 7),
    keywords=lambda x: torch.add(input=x, other=x.sin(), alpha=2).clamp(min=-x.abs(), max=x * x),
    isin=lambda x: torch.isin(x.round(), torch.tensor([0.0, 1.0], dtype=x.dtype)),
    half=lambda x: x.half().to(torch.float64).type_as(x),
    in_place=lambda x: (x * 1).mul_(x).sigmoid_(),
    masked_fill_=lambda x: x.clone().masked_fill_(x > 0, 2),
    relu_in_place=lambda x: F.relu(x + 0, inplace=True),
    prelu=lambda x: F.prelu(x, x.new_tensor([0.25])),
    elu_=lambda x: F.elu_(x + 0),
    special=lambda x: torch.special.xlog1py(x, torch.special.erfcx(x)),
    polygamma=lambda x: torch.polygamma(1, x),
    full_like=lambda x: torch.full_like(x, 3),
    out=lambda x: torch.mul(x.detach(), 2, out=torch.empty_like(x)),
    pair_max=lambda x: torch.max(x, x.cos()),
    embedding=lambda x: F.embedding((x.abs() * 2).long() % 5, torch.arange(10.0).view(5, 2)),
    table_lookup=lambda x: torch.arange(10.0).view(5, 2)[x.long() % 5],
    one_hot=lambda x: F.one_hot(x.long() % 3, 3),
    mask_assignment=lambda x: _assigned(x, x > 0, 0.5),
    unsqueeze=lambda x: x.unsqueeze(-1).expand(*[-1] * x.dim(), 2),
    squeeze=lambda x: x[..., None].squeeze(-1),
    stack=lambda x: torch.stack([x, x.exp()], -1),
    mse=lambda x: F.mse_loss(x, x.sin(), reduction="none"),
    bce=lambda x: F.binary_cross_entropy_with_logits(x, x.detach().sigmoid(), reduction="none"),
)
def test_on_each_element(function):
    check_everywhere(function)


def _assigned(tensor, key, value):
    tensor = tensor.clone()
    tensor[key] = value
    return tensor


def _at(x, dim, key):
    return (..., key, *[slice(None)] * (-1 - dim))


@table(
    sum=lambda x, d: x.sum(d),
    sum_keepdim=lambda x, d: torch.sum(x, dim=d, keepdim=True),
    sum_of_booleans=lambda x, d: (x > 0).sum(d),
    sum_dtype=lambda x, d: x.sum(d, dtype=torch.float32),
    mean=lambda x, d: x.mean(d),
    centred=lambda x, d: x - x.mean(d, keepdim=True),
    amax=lambda x, d: x.amax(d),
    amax_of_ties=lambda x, d: (x + (x.round() - x).detach()).round(decimals=3).amax(d),
    amin_of_integers=lambda x, d: (x * 9).long().amin(d, True),
    max=lambda x, d: x.max(d),
    min=lambda x, d: torch.min(x, d, keepdim=True),
    max_of_nan=lambda x, d: x.detach().log().max(d),
    argmax_of_ties=lambda x, d: x.round().argmax(d),
    argmin=lambda x, d: x.argmin(dim=d, keepdim=True),
    var=lambda x, d: x.var(d),
    var_biased=lambda x, d: x.var(d, unbiased=False, keepdim=True),
    std=lambda x, d: (x + 1e3).std(d, correction=0),
    logsumexp=lambda x, d: (x * 500).logsumexp(d),
    all=lambda x, d: (x > -1).all(d),
    any=lambda x, d: (x > 1).any(d, keepdim=True),
    count_nonzero=lambda x, d: x.round().count_nonzero(d),
    norm=lambda x, d: x.norm(dim=d),
    norm_1=lambda x, d: torch.linalg.vector_norm(x, 1, d, True),
    normalize=lambda x, d: F.normalize(x, dim=d),
    cosine=lambda x, d: F.cosine_similarity(x, x.exp(), d),
    softmax=lambda x, d: (x + 900).softmax(d),
    masked_softmax=lambda x, d: F.softmax(x.masked_fill(x < x.mean(d, True) - 1e-9, -torch.inf), dim=d),
    log_softmax=lambda x, d: F.log_softmax(x * 300, d),
    cumsum=lambda x, d: x.cumsum(d),
    cumsum_of_booleans=lambda x, d: torch.cumsum(x > 0, dim=d),
    cumprod=lambda x, d: x.cumprod(d),
    logcumsumexp=lambda x, d: x.logcumsumexp(d),
    sort=lambda x, d: x.sort(d),
    sort_stable=lambda x, d: torch.sort(x.round(), dim=d, descending=True, stable=True),
    argsort=lambda x, d: x.argsort(d),
    topk=lambda x, d: x.topk(2, d),
    smallest=lambda x, d: torch.topk(x, k=1, dim=d, largest=False),
    softmin=lambda x, d: F.softmin(x, d),
    prod=lambda x, d: x.prod(d),
    median=lambda x, d: x.median(d, keepdim=True),
    nanmean=lambda x, d: x.masked_fill(x > 2, torch.nan).nanmean(d),
    nansum=lambda x, d: x.masked_fill(x > 0, torch.nan).nansum(d),
    cummax=lambda x, d: x.cummax(d),
    diff=lambda x, d: x.diff(dim=d),
    roll=lambda x, d: x.roll(1, d),
    flip=lambda x, d: x.flip(d),
    gather=lambda x, d: x.gather(d, x.argsort(d)),
    gather_one=lambda x, d: x.gather(d, x.argmax(d, keepdim=True)),
    take_along_dim=lambda x, d: x.take_along_dim(x.argsort(d), d),
    cat=lambda x, d: torch.cat([x, x.cos()], d),
    transpose=lambda x, d: x.transpose(d, -1),
    movedim=lambda x, d: x.movedim(d, -1).sin(),
    unsqueeze=lambda x, d: x.unsqueeze(d - 1) if d == -1 else x.unsqueeze(d),
    first=lambda x, d: x.select(d, 0),
    last=lambda x, d: x[_at(x, d, -1)],
    tail=lambda x, d: x[_at(x, d, slice(1, None))],
    head=lambda x, d: x[_at(x, d, slice(None, -1))],
    strided=lambda x, d: x[_at(x, d, slice(-3, 5, 2))],
    picked=lambda x, d: x[_at(x, d, [1, 0, -1])],
    assign_last=lambda x, d: _assigned(x, _at(x, d, -1), 3.0),
    assign_tail=lambda x, d: _assigned(x, _at(x, d, slice(1, None)), x[_at(x, d, slice(None, -1))]),
    pad=lambda x, d: F.pad(x, [0, 0] * (-1 - d) + [1, 2], value=5.0),
)
@pytest.mark.parametrize("dim", [-1, -2, -3])
@pytest.mark.parametrize("small", [True, False])
def test_along_a_dimension(function, dim, small, monkeypatch):
    if not small:
        monkeypatch.setattr(segments, "_SMALL", 0)
    check_everywhere(
        lambda x: function(x, dim), [name for name, (shape, _) in STRUCTURES.items() if len(shape) >= -dim]
    )


@table(
    sum=lambda x: x.sum((-1, -2)),
    mean=lambda x: x.mean([-2, -1], keepdim=True),
    amax=lambda x: x.amax((-2, -1)),
    var=lambda x: x.var((-1, -2)),
    logsumexp=lambda x: x.logsumexp((-2, -1)),
    flatten=lambda x: x.flatten(-2),
    tril=lambda x: x.tril(1),
    mT=lambda x: x.mT,
    gram=lambda x: x @ x.mT,
    covariance=lambda x: torch.matmul(x.mT, x),
    attention=lambda x: (x @ x.transpose(-1, -2)).softmax(-1) @ x,
)
def test_on_two_dimensions(function):
    check_everywhere(function, [name for name, (shape, _) in STRUCTURES.items() if len(shape) > 1])


@table(
    linear=lambda x, w: F.linear(x, w, w[0]),
    linear_keywords=lambda x, w: F.linear(input=x, weight=w),
    matmul=lambda x, w: x @ w,
    matvec=lambda x, w: x @ w[0],
    reflected_matmul=lambda x, w: w @ x.mT,
    bias=lambda x, w: w[0] * x + w[1],
    layer_norm=lambda x, w: F.layer_norm(x, (4,), w[0], w[1]),
    rms_norm=lambda x, w: F.rms_norm(x, [4], w[0]),
    glu=lambda x, w: F.glu(x),
    view=lambda x, w: x.view(*x.shape[:-1], 2, 2),
    reshape=lambda x, w: x.unflatten(-1, (2, 2)).mT.reshape(*x.shape[:-1], 4),
    heads=lambda x, w: x.unflatten(-1, (2, 2)).transpose(-2, -3).softmax(-2).transpose(-2, -3).flatten(-2),
    chunk=lambda x, w: x.chunk(2, -1),
    split=lambda x, w: x.split([1, 3], dim=-1),
    unbind=lambda x, w: x.unbind(-1),
    narrow=lambda x, w: x.narrow(-1, 1, 2),
    repeat=lambda x, w: x.repeat(*[1] * (x.dim() - 1), 2),
    assign_features=lambda x, w: _assigned(x, (..., slice(2)), w[0, :2]),
    scale_in_place=lambda x, w: x.clone().mul_(x[..., :1]).add_(w[0]),
)
def test_on_features(function):
    weight = torch.randn(4, 4, dtype=torch.float64, requires_grad=True)
    check_everywhere(lambda x: function(x, weight), WITH_FEATURES, weight)


@table(
    sum=torch.sum,
    mean=torch.mean,
    max=torch.max,
    amin=torch.amin,
    var=torch.var,
    norm=torch.norm,
    any=lambda x: (x > 1).any(),
    flat=lambda x: x.reshape(-1),
    masked=lambda x: x[x > 0],
    masked_select=lambda x: x.masked_select(x > 0),
    l1=lambda x: F.l1_loss(x, x.cos()),
    huber=lambda x: F.huber_loss(x, torch.zeros_like(x), reduction="sum"),
    kl=lambda x: F.kl_div(x, x.exp().detach() + 1, reduction="sum"),
)
@pytest.mark.parametrize("structure", STRUCTURES)
def test_on_all_real_elements(function, structure):
    batch = Batch(structure)
    flat = torch.cat([member.flatten() for member in torch.utils._pytree.tree_leaves(batch.members)])
    assert_members(function(batch.nested), function(flat), batch.members)


@pytest.mark.parametrize("shape", ["D", "B1D", "1LD", "BLD", "BL1", "LD", "B11"])
@pytest.mark.parametrize("structure", SEQUENCES)
def test_dense_operands_broadcast_against_the_padded_shape(structure, shape):
    batch = Batch(structure)
    nested = batch.nested
    sizes = dict(zip("BLD", nested.shape)) | {"1": 1}
    dense = torch.randn([sizes[letter] for letter in shape], dtype=torch.float64, requires_grad=True)
    parts = [row[real] for row, real in zip(dense.expand(nested.shape), nested.mask)]
    for function in (operator.mul, lambda x, y: y - x, lambda x, y: x.clone().add_(y), lambda x, y: y.where(x > 0, x)):
        assert_members(function(nested, dense), each(function, batch.members, parts), [*batch.members, dense])


@pytest.mark.parametrize("structure", SEQUENCES)
def test_products_with_a_matrix_for_each_member(structure):
    batch = Batch(structure)
    nested, mask = batch.nested, batch.nested.mask
    matrices = torch.randn(len(nested), 4, 2, dtype=torch.float64, requires_grad=True)
    assert_members(torch.bmm(nested, matrices), each(torch.matmul, batch.members, list(matrices)), [matrices])
    weights = torch.randn(len(nested), 2, nested.shape[1], dtype=torch.float64, requires_grad=True)
    pooled = weights.masked_fill(~mask[:, None], torch.nan) @ nested
    assert type(pooled) is torch.Tensor
    assert_members(pooled, [w[:, real] @ x for w, real, x in zip(weights, mask, batch.members)], [weights])


@pytest.mark.parametrize("key", [slice(1, None), slice(None, None, 2), slice(0), [1, 0, 1], torch.tensor([-1]), []])
@pytest.mark.parametrize("structure", [name for name in STRUCTURES if name != "one member"])
def test_choosing_members(structure, key):
    batch = Batch(structure)
    chosen = batch.nested[key]
    assert isinstance(chosen, NestedTensor)
    assert_members(chosen, [batch.members[i] for i in torch.arange(len(batch.members))[key]], batch.members)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_joining_splitting_and_assigning_members(structure):
    a, b = Batch(structure), Batch(structure, seed=1)
    joined, members = torch.cat([a.nested, b.nested]), a.members + b.members
    assert_members(joined, members, members)
    assert_members(joined.split(len(a.members))[0], a.members, members)
    assert_members(joined[torch.arange(len(joined)) % 2 == 0], members[::2], members)
    assert_members(torch.stack([a.nested, b.nested]), [a.members, b.members], members)
    others, other = a.another()
    assert_members(_assigned(a.nested, -1, other[-1]), a.members[:-1] + others[-1:], a.members + others)
    assert_members(_assigned(a.nested, slice(1), other[:1]), others[:1] + a.members[1:], a.members + others)


@pytest.mark.parametrize("structure", SEQUENCES)
def test_joining_sequences_with_others_and_with_a_dense_prefix(structure):
    batch = Batch(structure)
    prefix = torch.randn(len(batch.members), 2, 4, dtype=torch.float64, requires_grad=True)
    expected = [torch.cat([p, x, x[2:]]) for p, x in zip(prefix, batch.members)]
    assert_members(torch.cat([prefix, batch.nested, batch.nested[:, 2:]], 1), expected, [*batch.members, prefix])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("structure", [*SEQUENCES, "heads"])
def test_attention(structure, causal):
    assert check(lambda x: F.scaled_dot_product_attention(x, x.sin(), x.cos(), is_causal=causal), Batch(structure))


@table(
    group_norm=lambda x: F.group_norm(x, 1),
    instance_norm=F.instance_norm,
    conv=lambda x: F.conv1d(x, torch.arange(18.0, dtype=x.dtype).view(2, 3, 3), padding=1),
    pool=lambda x: F.max_pool1d(x, 2),
)
def test_layers_that_mix_positions(function):
    batch = Batch("ragged last")
    assert_members(function(batch.nested), [function(x[None])[0] for x in batch.members], batch.members)


def test_a_view_of_each_member_as_a_vector():
    batch = Batch("images")
    assert_members(batch.nested.view(len(batch.members), -1), each(torch.flatten, batch.members), batch.members)


def test_batch_norm_uses_the_real_elements():
    batch, layer = Batch("ragged last"), torch.nn.BatchNorm1d(3, dtype=torch.float64)
    expected = layer(torch.cat(batch.members, 1)[None])[0].split([x.shape[1] for x in batch.members], 1)
    assert_members(layer(batch.nested), list(expected), batch.members)


def test_random_functions_keep_the_structure():
    ones = nested_tensor([torch.ones(600), torch.ones(400)])
    dropped = F.dropout(ones, 0.25)
    assert dropped.lengths().tolist() == [600, 400]
    assert dropped.unique().tolist() == pytest.approx([0, 4 / 3])
    assert torch.equal(torch.nn.Dropout().eval()(ones), ones)
    for random in (dropped, torch.rand_like(ones) * 2, torch.randn_like(ones) + 1, (ones / 2).bernoulli() * 2):
        assert random.mean(1).tolist() == pytest.approx([1, 1], abs=0.2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_accumulates_in_fp32(dtype):
    nested = nested_tensor([torch.ones(8192, 2), torch.ones(3, 2)], dtype=dtype)
    assert nested.sum(1).tolist() == [[8192, 8192], [3, 3]]
    assert (nested * 16).mean(1).tolist() == [[16, 16], [16, 16]]
    assert nested.softmax(1)[0][0, 0] == 1 / 8192
    assert nested.cumsum(1)[0][-1, 0] == 8192
    assert {x.dtype for x in (nested.sum(1), nested.var(1), nested.logsumexp(1), nested.log_softmax(1))} == {dtype}


@pytest.mark.parametrize("name", ["sum", "amax", "var", "softmax", "log_softmax", "cumsum", "logsumexp"])
def test_large_members_and_a_nan_that_stays_in_its_member(name):
    members = [torch.randn(n, 130, dtype=torch.float64) for n in (700, 2, 1500)]
    members[1][0] = torch.nan
    members = [member.requires_grad_() for member in members]
    result = getattr(NestedTensor(members), name)(1)
    assert_members(result, [getattr(member, name)(0) for member in members], members[::2])


@pytest.mark.parametrize("name", ["sum", "softmax", "std"])
def test_second_derivatives(name, monkeypatch):
    monkeypatch.setattr(segments, "_SMALL", 0)

    def function(values):
        result = getattr(NestedTensor.from_values(values, [2, 3]), name)(1)
        return result.values() if isinstance(result, NestedTensor) else result.square()

    assert torch.autograd.gradgradcheck(function, torch.randn(5, 2, dtype=torch.float64, requires_grad=True))


@table(
    add=lambda x: x + torch.ones(4),
    linear=lambda x: F.linear(x, torch.ones(4, 4)),
    softmax=lambda x: x.softmax(1),
    cumsum=lambda x: x.cumsum(1),
    sort=lambda x: x.sort(1).values,
    tail=lambda x: x[:, 1:],
    cat=lambda x: torch.cat([torch.cat([x, x]), torch.cat([x, x])], 1),
    sum=lambda x: x.sum(1, keepdim=True)[:, :0],
    max=lambda x: x.max(1, keepdim=True).values[:, :0],
    padded=lambda x: x.nested_like(x.tensor),
    view=lambda x: x.view(0, 0, 2, 2).flatten(2),
)
def test_an_empty_batch(function):
    assert function(NestedTensor.from_values(torch.ones(0, 4), [])).shape == (0, 0, 4)
