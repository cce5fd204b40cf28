"""A stock model on another model's weights, on which the probe leaves no trace."""

from __future__ import annotations

import copy
from typing import Any

from torch import nn

from ..apply import own_configurations
from ..masking import interface

_ATTACHED = ("forward", "generate", "_hf_nested", "_replicate_for_data_parallel", "_hf_hook", "_old_forward")
_ATTACHED += ("_output_capturing_hooks_installed", "_compiled_call_impl")  # type: ignore[assignment]
_LENGTH_SCALED = ("dynamic", "longrope")  # they follow the batch's longest sequence, and so differ from one alone
LARGEST_COPIED_BUFFER = 1 << 16


def twin(model: Any) -> Any:
    """New modules in eval mode, without hooks or overrides. Parameters are shared, and buffers that may change not."""
    copies: dict[nn.Module, nn.Module] = {}
    for module in model.modules():
        copies[module] = new = object.__new__(type(module))
        for name, value in vars(module).items():
            if name not in _ATTACHED:
                is_container = isinstance(value, dict | list | set)
                vars(new)[name] = (
                    type(value)() if name.endswith("_hooks") else copy.copy(value) if is_container else value
                )
    for module, new in copies.items():
        state = vars(new)
        state["training"] = False
        state["_modules"].update({name: copies[child] for name, child in module._modules.items() if child is not None})
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.numel() <= LARGEST_COPIED_BUFFER:
                new._buffers[name] = buffer.clone()
        if isinstance(kind := state.get("rope_type"), dict):
            state["rope_type"] = {layer: "default" if each in _LENGTH_SCALED else each for layer, each in kind.items()}
        elif kind in _LENGTH_SCALED:
            state["rope_type"] = "default"
    own_configurations(copies[model])
    for config in (vars(new)["config"] for new in copies.values() if hasattr(vars(new).get("config"), "model_type")):
        interface.restore(config)
        if getattr(config, "pad_token_id", 0) is None:  # as users do before they pad
            config.pad_token_id = 0
        if getattr(config, "rescale_every", 0):  # RWKV would divide its weights in place
            config.rescale_every = 0
        config.return_dict, config.output_attentions = True, False
    return copies[model]


def is_quantised(model: nn.Module) -> bool:
    """Such layers magnify rounding, and some repack their weights on the first call in eval mode."""
    return any(type(weight).__module__.startswith(("bitsandbytes.", "torchao.")) for weight in model.parameters())


def can_run(model: nn.Module) -> bool:
    """Whether all of the model's weights are whole and on one device, so that no hook has to fetch them."""
    parameters = list(model.parameters())
    is_sharded = any(
        hasattr(x, "ds_id") or hasattr(x, "_fsdp_flattened") or hasattr(x, "placements") for x in parameters
    )
    is_sharded = is_sharded or any(getattr(module, "_is_fsdp_managed_module", False) for module in model.modules())
    return not is_sharded and len({x.device for x in parameters}) == 1 and not parameters[0].is_meta
