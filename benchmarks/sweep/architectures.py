"""The text architectures in transformers' auto mappings, as tiny models."""

from __future__ import annotations

import copy
from typing import Any

import torch
import transformers
from transformers import AutoConfig
from transformers.models.auto import modeling_auto

from hf_nested.patch.probing.miniature import miniature

# An architecture is tested with the first of these heads that it has.
TASKS = (
    *("SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "TOKEN_CLASSIFICATION", "SEQUENCE_CLASSIFICATION"),
    *("QUESTION_ANSWERING", "TEXT_ENCODING"),
)

# Where the default configuration does not build, or leaves out a kind of layer that checkpoints have.
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_CROSSING = {"is_decoder": True, "add_cross_attention": True}
_WINDOWED = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 8}
_INDEXER |= {"indexer_compress_ratio": 4}
SETTINGS: dict[str, dict[str, Any]] = {
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{name: {"sliding_window": 4} for name in ("mixtral", "phi3", "phimoe", "starcoder2")},
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3"), _WINDOWED),
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "blt": {"use_cache": False},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}  # as in v3
    | {"share_att_key": True, "position_biased_input": False},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "encoder-decoder": {
        "encoder": {"model_type": "bert"},
        "decoder": {"model_type": "gpt2"} | _CROSSING,
        "pad_token_id": 0,
    },
    "esm": {"vocab_size": 128, "pad_token_id": 1, "mask_token_id": 2, "position_embedding_type": "rotary"},
    "esmc": {"vocab_size": 128},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "lfm2": {"full_attn_idxs": [1]},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"hash_seed": 0, "num_buckets": 2},
    "xmod": {"default_language": "en_XX"},
}
# Where sizes must fit each other in a way of their own.
SIZES: dict[str, dict[str, Any]] = {
    "dory": {"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2, "num_hidden_layers": 6}
    | {"layer_types": ["sliding_attention", "mlp", "full_attention", "mlp", "sliding_attention", "mlp"]},
    "gemma3n_text": {"activation_sparsity_pattern": [0.0] * 10, "altup_num_inputs": 2},  # or rounding alone is 1e-3
    "hrm_text": {"num_hidden_layers": 16},
    "layoutlmv3": {"coordinate_size": 12, "shape_size": 8, "visual_embed": False},
    "lilt": {"hidden_size": 96},
    "reformer": {"axial_pos_embds_dim": [16, 48], "axial_pos_shape": [16, 16]},
    "xlstm": {"qk_dim_factor": 1.0},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "linear_attention", "hybrid"]},
}


def classes(task: str) -> dict[str, str]:
    names = getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")
    return {model_type: name if isinstance(name, str) else name[0] for model_type, name in names.items()}


def architectures() -> dict[str, str]:
    """The name of a model class for each model type."""
    return dict(sorted({key: name for task in reversed(TASKS) for key, name in classes(task).items()}.items()))


def build(model_type: str, class_name: str | None = None, **settings: Any) -> Any:
    model_class = getattr(transformers, class_name or architectures()[model_type])
    config = AutoConfig.for_model(model_type, **copy.deepcopy(SETTINGS.get(model_type, {})) | settings)
    if not isinstance(config, model_class.config_class):
        config = config.get_text_config(decoder=True)
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 0
    torch.manual_seed(0)
    if (
        "SequenceClassification" in model_class.__name__
        and getattr(config.get_text_config(), "pad_token_id", 0) is None
    ):
        config.get_text_config().pad_token_id = 0
    return miniature(model_class, config, **SIZES.get(model_type, {}))
