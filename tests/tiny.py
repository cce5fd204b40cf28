"""Tiny random models, batches for them, and the stock results to compare with."""

import copy
import importlib
import types

import torch
from transformers import AutoConfig, PreTrainedModel

from hf_nested import NestedCollator, NestedTensor, patch_model

VOCAB, PAD, WINDOW = 67, 1, 4
LENGTHS = (7, 1, 12, 4, 5, 3)  # below, at and above the window

_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = _SIZES | {"num_key_value_heads": 2, "head_dim": 8}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_BERT = _SIZES | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
CONFIGS = {
    "llama": _DECODER,
    "mistral": _DECODER | {"sliding_window": WINDOW},
    "qwen2": _DECODER | _MIXED | {"use_sliding_window": True},
    "qwen3": _DECODER | _MIXED | {"use_sliding_window": True},
    "gemma2": _DECODER
    | _MIXED
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 8},
    "gemma3_text": _DECODER | _MIXED | {"query_pre_attn_scalar": 8},
    "phi3": _DECODER | {"sliding_window": WINDOW},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True},
    "bert": _BERT,
    "roberta": _BERT | {"type_vocab_size": 2},
    "distilbert": {"dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4, "dropout": 0.0, "attention_dropout": 0.0},
    "modernbert": _SIZES
    | {"local_attention": WINDOW, "global_attn_every_n_layers": 2, "cls_token_id": 2, "sep_token_id": 3},
}
DECODERS = tuple(CONFIGS)[:8]
ENCODERS = tuple(CONFIGS)[8:]


def classes(model_type):
    """Every model class of a type: the base model and each of its heads."""
    folder = model_type.removesuffix("_text")
    module = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    found = [getattr(module, name) for name in module.__all__]
    found = [cls for cls in found if issubclass(cls, PreTrainedModel) and "PreTrained" not in cls.__name__]
    return [cls for cls in found if cls.config_class.model_type == model_type]


def build(model_type, head="", attention=None, **overrides):
    """A model in eval mode whose class name ends with `head`. Its weights have a gain near one, so that leaks show."""
    endings = {"": ("Model",), "LM": ("ForCausalLM", "LMHeadModel", "ForMaskedLM")}.get(head, (head,))
    candidates = [cls for cls in classes(model_type) if cls.__name__.endswith(endings)]
    if head == "LM" and model_type in ENCODERS:
        candidates = [cls for cls in candidates if "Masked" in cls.__name__]
    cls = min(candidates, key=lambda cls: len(cls.__name__))
    settings = {"vocab_size": VOCAB, "pad_token_id": PAD, "bos_token_id": 2, "eos_token_id": 3, "num_labels": 3}
    if model_type in ENCODERS and cls.__name__.endswith(("ForCausalLM", "LMHeadModel")):
        settings["is_decoder"] = True
    if "QuestionAnswering" in cls.__name__:
        settings["num_labels"] = 2
    config = AutoConfig.for_model(model_type, **settings | CONFIGS[model_type] | overrides)
    config._attn_implementation = attention or ("eager" if model_type == "gemma2" else "sdpa")
    model = cls(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1:
                parameter.normal_(std=1 if "emb" in name or name.endswith(("wte.weight", "wpe.weight")) else 32**-0.5)
            else:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


def pair(*args, **kwargs):
    """A stock model, and a patched copy."""
    stock = build(*args, **kwargs)
    return stock, patch_model(copy.deepcopy(stock))


def examples(model, lengths=LENGTHS):
    """Random examples, with the targets that the model's head takes."""
    name, rows = type(model).__name__, []
    for length in lengths:
        row = {"input_ids": torch.randint(4, VOCAB, (length,))}
        labels = torch.randint(3 if "Token" in name else VOCAB, (length,))
        labels[1:-1][torch.rand(max(length - 2, 0)) < 0.4] = -100
        if "MultipleChoice" in name or "DoubleHeads" in name:
            row["input_ids"] = [torch.randint(4, VOCAB, (size,)) for size in (length, length + 2)]
            if "DoubleHeads" in name:
                row |= {"labels": row["input_ids"], "mc_token_ids": torch.tensor([length - 1, length]), "mc_labels": 1}
            else:
                row["labels"] = length % 2
        elif "SequenceClassification" in name or "NextSentence" in name:
            row["labels"] = length % 2
        elif "QuestionAnswering" in name:
            row |= {"start_positions": length // 2, "end_positions": length - 1}
        elif "PreTraining" in name:
            row |= {"labels": labels, "next_sentence_label": length % 2}
        elif name.endswith(("LM", "LMHeadModel", "TokenClassification")):
            row["labels"] = labels
        rows.append(row)
    return rows


def nested(rows):
    return NestedCollator()(rows)


def padded(rows, side="right"):
    """The batch that a stock collator makes."""
    batch = dict(nested(rows))
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    fills = {"input_ids": PAD, "labels": -100}
    if side == "left" and "mc_token_ids" in batch:
        batch["mc_token_ids"] = batch["mc_token_ids"] + (~batch["input_ids"].mask).sum(-1)
    return {
        name: value.to_padded_tensor(fills.get(name, 0), side=side) if isinstance(value, NestedTensor) else value
        for name, value in batch.items()
    }


def gradients(model, loss):
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    model.zero_grad()
    loss.backward()
    return {name: torch.zeros_like(p) if p.grad is None else p.grad.clone() for name, p in parameters.items()}


def assert_close(actual, expected, tolerance=3e-5):
    """Equal to fp32 rounding, relative to the largest value."""
    tensors = expected.values() if isinstance(expected, dict) else [expected]
    scale = max([1.0] + [float(x.detach().nan_to_num().abs().max()) for x in tensors if x.numel()])
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)


def written_in(module, function):
    """`function` as if that module had defined it, so that the patch trusts it."""
    scope = function.__globals__ | {"__name__": module}
    return types.FunctionType(function.__code__, scope, closure=function.__closure__)


class Watch(torch.utils._python_dispatch.TorchDispatchMode):
    """Records the rows of each matrix product with a weight, and the largest tensor that any operation makes."""

    def __init__(self):
        super().__init__()
        self.rows, self.largest = set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.rows.add(len(result))
        for tensor in torch.utils._pytree.tree_leaves(result):
            if type(tensor) is torch.Tensor and tensor.is_floating_point():
                self.largest = max(self.largest, tensor.untyped_storage().nbytes() // tensor.element_size())
        return result
