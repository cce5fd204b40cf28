"""A model's architecture in miniature: the same code and options, with tiny sizes and random weights.

Faults that a real model hides from a few short sequences show in its miniature. Windows, chunks and thresholds are a
few tokens long, weights have a gain near one, and it runs in fp32 on the CPU wherever the model itself is.
"""

from __future__ import annotations

import copy
import re
from typing import Any

import torch
from torch import nn

VOCAB, HIDDEN, HEADS, HEAD, WINDOW = 128, 64, 4, 16, 4
MOST_PARAMETERS = 20_000_000

# The first pattern that matches a setting's whole name gives the largest value that it keeps.
_LIMITS = {
    r".*vocab.*|.*hash_buckets": VOCAB,
    r"(.*_)?(window(_size|_len)?|radius|chunk_(size|length)|block_size)|local_attention|floor_scale": WINDOW,
    r"original_max_position_embeddings|.*_n_floor|rel_extent|.*index.*_(topk|budget)": 2 * WINDOW,
    r"position_buckets|.*rope_head_dim|rotary_dim|.*nope_head_dim": HEAD // 2,
    r"max_.*position.*|n_positions|n_ctx|max_seq_len|context_length|model_max_length": 4 * HIDDEN,
    r"index(er)?_n_heads": 32,  # with few, the scores of a top-k indexer tie at zero
    r"mamba_(n|num)_heads|n_mamba_heads": 2 * HEADS,
    r"(.*_)?(num_key_value_heads|kv_heads|query_groups|key_heads)|index_num_heads": 2,
    r".*n_?groups?|.*expert_group|o_groups": 2,
    r".*heads|n_head|.*_groups|(.*_)?(d_)?state(_size)?": HEADS,
    r".*head_?(dim|size)|dim_head|.*d_(head|kv)|kv_channels|query_pre_attn_scalar|.*rank": HEAD,
    r".*experts_per_tok.*|moe_k|.*top_?k(_experts)?|.*shared_experts|expert_capacity": 2,
    r".*experts|zero_expert_num": 8,
    r"(.*_)?dim|d_(model|ff|inner|latents)|dim_ff|dff|n_(embd|inner)|lru_width|num_latents": HIDDEN,
    r"mamba_d_ssm": 2 * HIDDEN,
    r".*(intermediate|ffn|feed_forward|hidden|emb(ed|edding)?|bottleneck|latent|proj)_(size|dim).*": HIDDEN,
    r"first_k_dense_replace|num_dense_(layers|blocks)|topk_group": 1,
}
_DROPPED = ("dtype", "quantization_config", "_name_or_path", "output_attentions")
_DEPTH = re.compile(r"(.*_)?(num|n)_(.*_)?layers?|(.*coder|[lrx])_layers|depth|num_layers_per_stack|num_blocks")


def shrunk(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings of a configuration, and of those inside it, for a tiny model with every kind of layer."""
    depths = {value for name, value in settings.items() if _DEPTH.fullmatch(name) and type(value) is int}
    per_layer = {name: x for name, x in settings.items() if isinstance(x, list | tuple) and len(x) in depths and x}
    kinds = [list(map(str, x)) for name, x in per_layer.items() if name.endswith(("types", "type", "rope_layers"))]
    firsts = [each.index(kind) for each in kinds for kind in each]
    firsts += [settings.get("attn_layer_offset") or 0, *(settings.get("attn_layer_indices") or ())[:1]]
    depth = max(1, len(settings.get("block_types") or ()) - 1, *firsts) + 1
    shares = bool(settings.get("num_kv_shared_layers"))

    def shrink(name: str, value: Any) -> Any:
        if name == "num_kv_shared_layers":
            return depth * shares
        if name == "per_layer_config" and value:
            return {index: shrunk(each) for index, each in value.items() if int(index) < depth * (1 + shares)}
        if name == "compress_rates":
            return dict.fromkeys(value, WINDOW)
        if isinstance(value, dict):
            return value if "label" in name else shrunk(value)
        if isinstance(value, list | tuple):
            if name in per_layer and value is settings[name]:
                return [shrink(name.removesuffix("_per_layer"), item) for item in value[: depth * (1 + shares)]]
            if re.search(r"layer(s|_ids|_indices)$|_idxs$", name):
                return [index for index in value if not isinstance(index, int) or index < depth]
            return [shrink(name, item) for item in value]
        if type(value) is not int:
            return value
        if name.endswith(("token_id", "token_index")):
            return value if value < VOCAB else VOCAB - 1 - value % 16
        limit = next((limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, name)), None)
        if limit is None and _DEPTH.fullmatch(name):
            limit = depth * (1 + shares)
        return value if limit is None else min(value, limit)

    small = {name: shrink(name, value) for name, value in settings.items() if name not in _DROPPED}
    _fit(settings, small)
    return small


def _fit(settings: dict[str, Any], small: dict[str, Any]) -> None:
    """Restore the relations between settings that layers rely on."""
    for prefix in ("", "swa_"):
        heads, shared = f"{prefix}num_attention_heads", f"{prefix}num_key_value_heads"
        if shared in settings and settings[shared] == settings.get(heads):
            small[shared] = small[heads]
    if "qk_rope_head_dim" in settings and settings.get("head_dim") == settings["qk_rope_head_dim"]:
        small["head_dim"] = small["qk_rope_head_dim"]
    if "mamba_d_head" in settings:
        small["mamba_d_head"] = "auto"
    if {"expand", "head_dim"} <= settings.keys():
        small["num_heads"] = small["expand"] * small["hidden_size"] // small["head_dim"]
    if "attention_hidden_size" in settings and "n_mamba_heads" in settings:
        small["attention_hidden_size"] = 2 * small["hidden_size"]
        small["attention_head_dim"] = 2 * small["hidden_size"] // small["num_attention_heads"]
    rope = small.get("rope_parameters") or {}
    for each in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        pairs = int(HEAD * each.get("partial_rotary_factor", 1)) // 2
        if "mrope_section" in each:
            each["mrope_section"] = [pairs - pairs // 3 * 2, pairs // 3, pairs // 3]
        each.update({name: each[name][:pairs] for name in ("short_factor", "long_factor") if name in each})


def miniature(model_class: Any, config: Any, **changes: Any) -> Any:
    """A tiny `model_class` in eval mode. It draws from torch's generator, and raises if `config` does not shrink."""
    settings = shrunk(config.to_dict()) | changes
    attention = settings.pop("attn_implementation", None)
    small = type(config).from_dict(settings)
    small._attn_implementation = attention
    with torch.device("meta"):
        parameters = sum(parameter.numel() for parameter in model_class(copy.deepcopy(small)).parameters())
    if parameters > MOST_PARAMETERS:
        raise ValueError(f"the miniature of {model_class.__name__} would have {parameters:,} parameters")
    with torch.device("cpu"):
        return with_unit_gain(model_class(small).float().eval())


@torch.no_grad()
def with_unit_gain(model: nn.Module) -> nn.Module:
    """At the usual initialisation, biases are zero and layers add so little that a leak hides in the rounding."""
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if not parameter.is_floating_point():
                continue
            if isinstance(module, nn.Embedding):
                parameter.normal_()
            elif parameter.numel() and parameter.squeeze().dim() > 1:
                is_plain = isinstance(module, nn.Linear | nn.modules.conv._ConvNd)
                parameter.normal_(std=(parameter[0].numel() if is_plain else HIDDEN) ** -0.5)
            else:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model
