"""`Seq2SeqTrainer`, streaming data, a plain accelerate loop, and what a run leaves on disk."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from datasets import Dataset
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from transformers import (
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from hf_nested import NestedCollator, patch_model, use_token_budget
from tests import tiny
from tests.integrations import common
from tests.integrations.common import assert_same_training
from tests.tiny import assert_close


def rows_for(model, count=16):
    return [{k: v.tolist() for k, v in row.items()} for row in tiny.examples(model, torch.randint(2, 14, (count,)))]


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("is_nested", [True, False])
@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_seq2seq_trainer(tmp_path, attended, model_type, is_nested, beams):
    stock, tokenizer = common.seq2seq(model_type), common.tokenizer()
    pairs = zip(common.texts(11, 1), common.texts(11, 2, longest=6))
    rows = [tokenizer(source, text_target=f"{target} [EOS]") for source, target in pairs]
    settings = {"predict_with_generate": True, "generation_max_length": 9, "generation_num_beams": beams}
    arguments = Seq2SeqTrainingArguments(str(tmp_path), per_device_eval_batch_size=4, **common.TRAINING | settings)
    patched = patch_model(copy.deepcopy(stock))
    collator = NestedCollator() if is_nested else DataCollatorForSeq2Seq(tokenizer, patched)
    ours = Seq2SeqTrainer(patched, arguments, collator, rows, processing_class=tokenizer)
    theirs = Seq2SeqTrainer(stock, arguments, DataCollatorForSeq2Seq(tokenizer, stock), rows, None, tokenizer)
    assert_same_training(ours, theirs)

    ours, theirs = ours.predict(rows), theirs.predict(rows)
    assert ours.metrics["test_loss"] == pytest.approx(theirs.metrics["test_loss"], rel=1e-4) and attended
    for name in ("predictions", "label_ids"):  # either fill may stand at padding, as in stock between batches
        arrays = (np.where((x := getattr(result, name)) == -100, tiny.PAD, x) for result in (ours, theirs))
        np.testing.assert_array_equal(*arrays, strict=True)


def test_a_streaming_data_set(tmp_path, attended):
    stock, patched = tiny.pair("llama", "LM")
    stream = Dataset.from_list(rows_for(stock, 10)).to_iterable_dataset()
    arguments = TrainingArguments(str(tmp_path), **common.TRAINING | {"max_steps": 5})
    ours = Trainer(patched, arguments, NestedCollator(), stream)
    theirs = Trainer(stock, arguments, tiny.padded, stream)
    assert_same_training(ours, theirs)
    assert ours.evaluate(stream)["eval_loss"] == pytest.approx(theirs.evaluate(stream)["eval_loss"], rel=1e-4)
    assert attended


@pytest.fixture
def accelerator(request):
    AcceleratorState._reset_state(True)
    yield Accelerator(cpu=True, gradient_accumulation_steps=2, mixed_precision=request.param)
    AcceleratorState._reset_state(True)


@pytest.mark.parametrize(("accelerator", "tolerance"), [("no", 3e-5), ("bf16", 2e-2)], indirect=["accelerator"])
def test_a_plain_accelerate_loop(accelerator, tolerance, attended):
    models, results = tiny.pair("qwen2", "LM"), []
    rows = rows_for(models[0])
    for model, collator in zip(models, (tiny.padded, NestedCollator())):
        optimizer, loader = torch.optim.SGD(model.parameters(), 0.01), DataLoader(rows, 4, collate_fn=collator)
        model, optimizer, loader = accelerator.prepare(model.train(), optimizer, loader)
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
        results.append(accelerator.unwrap_model(model, keep_fp32_wrapper=False)(**batch).loss)
    assert_close(*results, tolerance)
    assert attended


class Killed(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 4:
            raise InterruptedError


@pytest.mark.parametrize("by_tokens", [False, True])
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(tmp_path, by_tokens):
    def trainer(name, *callbacks):
        torch.manual_seed(0)
        model = patch_model(tiny.build("llama", "LM", attention_dropout=0.1))
        settings = {"max_steps": 7, "save_strategy": "steps", "save_steps": 3, "optim": "adamw_torch"}
        arguments = TrainingArguments(str(tmp_path / name), **common.TRAINING | settings)
        made = Trainer(model, arguments, NestedCollator(), rows_for(model, 18), callbacks=list(callbacks))
        return use_token_budget(made, max_tokens=30) if by_tokens else made

    trainer("unbroken").train()
    with pytest.raises(InterruptedError):
        trainer("broken", Killed()).train()
    trainer("broken").train(resume_from_checkpoint=True)
    weights = (load_file(tmp_path / name / "checkpoint-7" / "model.safetensors") for name in ("unbroken", "broken"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


LOAD = """
import pathlib, sys, torch, transformers
sys.modules["hf_nested"] = None  # importing it now fails
folder = pathlib.Path(sys.argv[1])
ids, logits = torch.load(folder / "expected.pt")
for saved in (folder / "model", folder / "checkpoint-3"):
    torch.testing.assert_close(transformers.AutoModelForCausalLM.from_pretrained(saved)(ids).logits, logits)
torch.load(saved / "training_args.bin", weights_only=False)
"""


def test_checkpoints_load_without_this_package(tmp_path):
    model = patch_model(tiny.build("llama", "LM"))
    arguments = TrainingArguments(str(tmp_path), **common.TRAINING | {"save_strategy": "steps"})
    Trainer(model, arguments, NestedCollator(), rows_for(model)).train()
    model.save_pretrained(tmp_path / "model")
    ids = torch.tensor([[5, 6, 7]])
    torch.save((ids, model.eval()(ids).logits.detach()), tmp_path / "expected.pt")
    assert not [path for path in tmp_path.rglob("*.*") if b"hf_nested" in path.read_bytes()]
    subprocess.run([sys.executable, "-c", LOAD, tmp_path], check=True, timeout=120)
