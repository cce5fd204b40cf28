"""The ways to run a batch. Each takes a stock model and returns a step: from examples to a loss or to embeddings.

A step includes its collation and, in training, the backward pass.
"""

from __future__ import annotations

import copy
import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, DataCollatorWithFlattening

from .. import NestedCollator, NestedTensor, patch_model
from ..attention import CAUSAL, FULL, varlen_attention
from ..kernels import cpu
from ..kernels.cpu_matmul import SETTING
from ..tensor import Layout
from .workloads import Batch

Step = Callable[[Batch], Tensor]


def twin(model: Any) -> Any:
    """Another model on the same parameters, so that every contender reads the same memory."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def _run(model: Any, inputs: dict[str, Any], pool: Callable[[Any], Tensor], weight: float = 1) -> Tensor:
    inputs = {name: x.to(model.device, non_blocking=True) if isinstance(x, Tensor) else x for name, x in inputs.items()}
    if not model.training:
        with torch.inference_mode():
            if (labels := inputs.pop("labels", None)) is not None:
                return _likelihoods(model(**inputs).logits, labels)
            return pool(model(**inputs).last_hidden_state)
    loss = model(**inputs).loss * weight
    loss.backward()
    return loss.detach()


def _likelihoods(logits: Tensor, labels: Tensor) -> Tensor:
    """Of each example's labelled tokens."""
    targets = labels.roll(-1, 1)
    counted = (targets != -100) & (torch.ones_like(labels).cumsum(1).roll(-1, 1) > 1)
    losses = torch.nn.functional.cross_entropy(logits[counted].float(), targets[counted], reduction="none")
    return -torch.stack([part.sum() for part in losses.split(counted.sum(1).tolist())])


def padded(model: Any) -> Step:
    def step(batch: Batch) -> Tensor:
        fills = {"input_ids": getattr(model.config, "pad_token_id", None) or 0, "labels": -100}
        inputs = {name: pad_sequence([torch.tensor(x[name]) for x in batch], True, fills[name]) for name in batch[0]}
        lengths = torch.tensor([[len(example["input_ids"])] for example in batch])
        mask = inputs["attention_mask"] = (torch.arange(int(lengths.max())) < lengths).long()
        return _run(model, inputs, lambda hidden: ((mask / lengths).to(hidden)[:, None] @ hidden)[:, 0])

    return step


def one_at_a_time(model: Any) -> Step:
    def step(batch: Batch) -> Tensor:
        shift = int(model.can_generate() and not model.config.is_encoder_decoder)
        terms = [sum(label != -100 for label in x["labels"][shift:]) if model.training else 1 for x in batch]
        results = []
        for example, count in zip(batch, terms):
            if count:
                inputs = {name: torch.tensor([values]) for name, values in example.items()}
                results.append(_run(model, inputs, lambda hidden: hidden.mean(1), count / sum(terms)))
        return torch.stack(results).sum() if model.training else torch.cat(results)

    return step


def flattened(model: Any, varlen: bool = False) -> Step:
    collator = DataCollatorWithFlattening()

    def step(batch: Batch) -> Tensor:
        lengths, inputs = [len(example["input_ids"]) for example in batch], dict(collator(batch))
        if not model.training:
            del inputs["labels"]
        if varlen:
            inputs["boundaries"] = Layout.of(lengths)
        return _run(model, inputs, lambda hidden: NestedTensor.from_values(hidden[0], lengths).mean(1))

    return step


def flattened_varlen(model: Any) -> Step:
    """Flattened batches on our attention kernel, as they run where flash-attn is installed."""

    def attention(module: Any, *states: Tensor, boundaries: Layout, scaling: float, **kwargs: Any) -> Any:
        query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in states[:3])
        band = CAUSAL if module.is_causal else FULL
        return varlen_attention(query, key, value, boundaries, band=band, scale=scaling).unsqueeze(0), None

    AttentionInterface.register("boundaries", attention)
    model = twin(model)
    model.config._attn_implementation = "boundaries"
    return flattened(model, varlen=True)


def trl_padding_free(model: Any) -> Step:
    """`SFTTrainer`'s own collator and loss."""
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"end": 0})), eos_token="end")
    with tempfile.TemporaryDirectory() as folder:
        settings = {"bf16": False, "gradient_checkpointing": False, "use_cpu": model.device.type == "cpu"}
        arguments = SFTConfig(folder, padding_free=True, max_length=None, report_to=[], **settings)
        data = Dataset.from_list([{"input_ids": [0, 0]}])
        trainer = SFTTrainer(twin(model), arguments, train_dataset=data, processing_class=tokenizer)

    def step(batch: Batch) -> Tensor:
        loss = trainer.compute_loss(trainer.model, trainer._prepare_inputs(trainer.data_collator(batch)))
        loss.backward()
        return loss.detach()

    return step


def onnx_runtime(model: Any, size: int | None = None) -> Step:
    """The model's published export, on `size` sequences at a time."""
    import onnxruntime
    from huggingface_hub import hf_hub_download

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads spin into the next one's turn
    export = hf_hub_download("Xenova/" + model.name_or_path.rpartition("/")[2], "onnx/model.onnx")
    session = onnxruntime.InferenceSession(export, options)

    def encode(batch: Batch) -> Tensor:
        ids = pad_sequence([torch.tensor(example["input_ids"]) for example in batch], True, -1).numpy()
        mask = (ids >= 0).astype(ids.dtype)
        (hidden,) = session.run(None, {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": 0 * mask})
        return torch.from_numpy(((mask / mask.sum(1, keepdims=True)).astype(hidden.dtype)[:, None] @ hidden)[:, 0])

    return lambda batch: torch.cat(
        [encode(batch[at : at + (size or len(batch))]) for at in range(0, len(batch), size or len(batch))]
    )


def compiled(contender: Callable[[Any], Step], model: Any) -> Step:
    model = twin(model)
    model.compile(dynamic=True)
    return contender(model)


def nested(model: Any) -> Step:
    collator = NestedCollator()
    return lambda batch: _run(model, collator(batch), lambda hidden: hidden.mean(1))


def patched(contender: Callable[..., Any], route: str, model: Any, *args: Any, **options: Any) -> Any:
    with mock.patch.dict(os.environ, {SETTING: route}):
        return contender(patch_model(twin(model), **options), *args)


def without_numba(contender: Callable[..., Any], *args: Any) -> Any:
    return mock.patch.object(cpu, "compiled_kernels", lambda: None)(contender(*args))


OURS: dict[str, Callable[..., Step]] = {
    "nested": partial(patched, nested, "auto"),
    "nested, torch's matmul": partial(patched, nested, "torch"),
    "nested, without Numba": partial(without_numba, partial(patched, nested, "auto")),
    "nested, unshared": partial(patched, nested, "auto", share_prefixes=False),
    "nested, compiled": partial(patched, partial(compiled, nested), "auto"),
    "patched, padded input": partial(patched, padded, "auto"),
}
ALTERNATIVES: dict[str, Callable[[Any], Step]] = {
    "padded": padded,
    "sorted": padded,  # on other batches: see Workload.by_length
    "one at a time": one_at_a_time,
    "flattened": flattened,
    "flattened, varlen kernel": flattened_varlen,
    "TRL padding-free": trl_padding_free,
    "padded, compiled": partial(compiled, padded),
    "sorted, compiled": partial(compiled, padded),
    "ONNX Runtime, sorted": onnx_runtime,
    "ONNX Runtime, sorted, 8 at a time": partial(onnx_runtime, size=8),
    "ONNX Runtime, one at a time": partial(onnx_runtime, size=1),
}
