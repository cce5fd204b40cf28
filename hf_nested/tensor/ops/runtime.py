"""What torch's machinery needs of a tensor: devices and dtypes, autograd, memory, and collectives."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils import _pytree as pytree

from ..dispatch import HANDLERS, Function, implements
from ..factories import as_nested_tensor
from ..layout import is_recording
from ..nested import NestedTensor, plain
from .common import like

_PROPERTIES = """
    is_cpu is_cuda is_meta is_mps is_xla is_xpu is_nested is_sparse is_quantized is_mkldnn layout itemsize nbytes
    retains_grad
"""


def _flat(operand: Any) -> Any:
    return operand.values() if isinstance(operand, NestedTensor) else operand


@implements(
    """
    element_size get_device is_complex is_contiguous is_floating_point is_inference is_pinned is_shared is_signed
    is_conj is_neg nelement result_type record_stream retain_grad item __bool__ __contains__ __float__ __int__ data_ptr
    new_empty new_full new_ones new_tensor new_zeros unique bincount
    """,
    torch.numel,
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
)
def of_buffer(func: Function, *args: Any, **kwargs: Any) -> Any:
    """The buffer's answer is the nested tensor's."""
    return func(*map(_flat, args), **kwargs)


@implements("stride storage_offset _is_view", Tensor._base.__get__)  # type: ignore[union-attr]
def of_wrapper(func: Function, *args: Any, **kwargs: Any) -> Any:
    with plain():
        return func(*args, **kwargs)


@implements("untyped_storage", *(getattr(Tensor, name).__get__ for name in ("is_leaf", "grad_fn", "_version")))
def of_buffer_or_wrapper(func: Function, input: NestedTensor) -> Any:
    """`torch.compile` must see the wrapper as autograd's C++ does."""
    return of_wrapper(func, input) if is_recording() else func(input.values())


@implements(
    """
    to type type_as cpu cuda contiguous pin_memory share_memory_
    bfloat16 bool byte cdouble cfloat char double float half int long short
    """
)
def convert(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(input, NestedTensor):
        return func(input, *map(_flat, args), **kwargs)
    source = input.values()
    values = func(source, *map(_flat, args), **kwargs)
    if values is source:
        return input
    result = like(input, values)
    # Whoever needs to know the ids or labels of a batch on a device can then do so without waiting for it.
    left_host = isinstance(values, Tensor) and type(source) is Tensor and source.is_cpu and not values.is_cpu
    if left_host and values.dtype == source.dtype == torch.int64 and not values.is_inference():
        result._host = source.clone(), values._version
    return result


for _name in ("data", "real", "imag"):
    HANDLERS[getattr(Tensor, _name).__get__] = lambda func, input: like(input, func(input.values()))


@implements("numpy __array__")
def to_numpy(func: Function, input: NestedTensor, *args: Any, **kwargs: Any) -> Any:
    """numpy has no ragged arrays, so this is the padded one: what `Trainer` hands to `compute_metrics`."""
    return func(input.to_padded_tensor(), *args, **kwargs)


@implements("register_hook")
def register_hook(func: Function, input: NestedTensor, hook: Function) -> Any:
    guide = like(input, input._buffer.new_empty(()).expand(input._buffer.shape))  # the hook must not keep `input` alive
    return input.values().register_hook(lambda grad: _flat(hook(like(guide, grad))))


@implements("", Tensor.backward, torch.autograd.backward)
def backward(func: Function, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = pytree.tree_map(_flat, (args, kwargs))
    return func(*args, **kwargs)


@implements("", torch.autograd.grad)
def grad(func: Function, outputs: Any, inputs: Any, **kwargs: Any) -> Any:
    grads = backward(func, outputs, inputs, **kwargs)
    return tuple(like(x, grad) if isinstance(x, NestedTensor) else grad for x, grad in zip(inputs, grads))


if dist.is_available():
    # Collectives move equal blocks, so each process sends its padded tensor, as accelerate expects.

    @implements("", dist.all_gather)
    def all_gather(func: Function, tensor_list: list[Tensor], tensor: NestedTensor, *args: Any, **kwargs: Any) -> Any:
        padded = tensor.to_padded_tensor()
        for output in tensor_list:
            if isinstance(output, NestedTensor):  # from `empty_like`: it has this process's lengths, not the sender's
                output.__dict__ = as_nested_tensor(torch.empty_like(padded), **tensor.options._asdict()).__dict__
        blocks = [x.values().view(padded.shape) if isinstance(x, NestedTensor) else x for x in tensor_list]
        return func(blocks, padded, *args, **kwargs)

    @implements(
        "", *(getattr(dist, name) for name in ("all_gather_into_tensor", "all_gather_single") if hasattr(dist, name))
    )
    def all_gather_flat(func: Function, output: Tensor, tensor: NestedTensor, group: Any = None, **kwargs: Any) -> Any:
        padded, processes = tensor.to_padded_tensor(), dist.get_world_size(group)
        if output.dim() == 1 and len(output) == processes * tensor.numel():  # sized without the padding
            output, padded = output.resize_(processes * padded.numel()), padded.flatten()
        return func(output, padded, group=group, **kwargs)

    @implements("", dist.broadcast)
    def broadcast(func: Function, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            "A nested batch cannot be sent from one process to the others. With a streaming data set, let each read "
            "its own: TrainingArguments(accelerator_config={'dispatch_batches': False}), or accelerate's "
            "DataLoaderConfiguration(dispatch_batches=False)."
        )
