"""`Trainer` on nested batches, against `Trainer` on padded ones."""

import gc
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import Trainer, TrainingArguments

from hf_nested import NestedCollator
from tests import tiny
from tests.tiny import assert_close


def trainers(folder, model_type, head, count=23, trainer_options=None, **settings):
    """One for the patched model with our collator, and one for the stock model with padding."""
    torch.manual_seed(0)
    stock, patched = tiny.pair(model_type, head)
    rows = tiny.examples(stock, torch.randint(2, 14, (count,)).tolist())
    defaults = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 3, "max_steps": 4}
    # Adam turns the rounding of a gradient near zero into a whole step. test_checkpoints.py runs it on a real model.
    defaults |= {"optim": "sgd", "learning_rate": 0.002}
    quiet = {"logging_steps": 1, "save_strategy": "no", "report_to": [], "use_cpu": True, "disable_tqdm": True}
    for model, collator in ((patched, NestedCollator()), (stock, tiny.padded)):
        arguments = TrainingArguments(str(folder), **defaults | quiet | settings)
        yield Trainer(model, arguments, collator, train_dataset=rows, eval_dataset=rows, **trainer_options or {})


def curve(trainer):
    trainer.train()
    return torch.tensor([[x["loss"], x["grad_norm"]] for x in trainer.state.log_history if "loss" in x])


@pytest.mark.parametrize(
    ("model_type", "head", "settings"),
    [
        ("llama", "LM", {"max_steps": 30}),
        ("llama", "LM", {"gradient_accumulation_steps": 3}),
        ("gemma2", "LM", {"gradient_checkpointing": True}),
        ("gpt2", "LM", {"label_smoothing_factor": 0.1}),
        ("bert", "LM", {"label_smoothing_factor": 0.1, "gradient_accumulation_steps": 2}),
        ("roberta", "TokenClassification", {}),
        ("distilbert", "SequenceClassification", {"dataloader_num_workers": 1}),
        ("bert", "MultipleChoice", {}),
    ],
)
def test_training_follows_the_stock_curve(tmp_path, model_type, head, settings):
    ours, theirs = map(curve, trainers(tmp_path, model_type, head, **settings))
    assert len(ours) == settings.get("max_steps", 4)
    assert_close(ours, theirs)


def test_mixed_precision(tmp_path):
    _, exact = map(curve, trainers(tmp_path, "qwen3", "LM", max_steps=12))
    ours, theirs = map(curve, trainers(tmp_path, "qwen3", "LM", max_steps=12, bf16=True, gradient_checkpointing=True))
    assert ((ours - exact).norm(dim=0) <= 2 * (theirs - exact).norm(dim=0)).all()


def assert_same_predictions(ours, theirs):
    ours, theirs = (trainer.predict(trainer.eval_dataset) for trainer in (ours, theirs))
    assert type(ours.label_ids) is np.ndarray and np.array_equal(ours.label_ids, theirs.label_ids)
    assert type(ours.predictions) is np.ndarray and ours.predictions.shape == theirs.predictions.shape
    labelled = theirs.label_ids != -100
    np.testing.assert_allclose(ours.predictions[labelled], theirs.predictions[labelled], atol=1e-3)
    assert ours.metrics["test_loss"] == pytest.approx(theirs.metrics["test_loss"], rel=1e-4)


@pytest.mark.parametrize(
    "settings", [{}, {"eval_accumulation_steps": 2}, {"per_device_eval_batch_size": 64}, {"count": 90}]
)
@pytest.mark.parametrize(
    ("model_type", "head"), [("llama", "LM"), ("bert", "TokenClassification"), ("gpt2", "SequenceClassification")]
)
def test_prediction(tmp_path, model_type, head, settings):
    assert_same_predictions(*trainers(tmp_path, model_type, head, **settings))


def test_compute_metrics_gets_padded_arrays(tmp_path):
    def accuracy(prediction):
        labelled = prediction.label_ids != -100
        assert prediction.inputs.shape == prediction.label_ids.shape == prediction.predictions.shape
        return {"accuracy": (prediction.predictions == prediction.label_ids)[labelled].mean(), "labels": labelled.sum()}

    options = {"compute_metrics": accuracy, "preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(-1)}
    pair = trainers(tmp_path, "bert", "TokenClassification", trainer_options=options, include_for_metrics=["inputs"])
    ours, theirs = (trainer.evaluate() for trainer in pair)
    assert (ours["eval_accuracy"], ours["eval_labels"]) == (theirs["eval_accuracy"], theirs["eval_labels"])


def test_answer_spans_never_fall_on_padding(tmp_path):
    trainer, _ = trainers(tmp_path, "bert", "QuestionAnswering", count=3)
    starts, _ = trainer.predict(trainer.eval_dataset).predictions
    for scores, row in zip(starts, trainer.eval_dataset):
        assert scores[len(row["input_ids"]) :].max(initial=-np.inf) < scores[: len(row["input_ids"])].min()


def test_two_processes(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        launch.append(f"--master-port={free.getsockname()[1]}")
    subprocess.run([*launch, "-m", "tests.patch.test_trainer", str(tmp_path)], check=True, timeout=300)


if __name__ == "__main__":  # in each of two processes. The last batch of a prediction is uneven.
    ours, theirs = trainers(sys.argv[1], "llama", "LM", gradient_accumulation_steps=2, ddp_backend="gloo")
    assert ours.args.world_size == 2
    assert_close(curve(ours), curve(theirs))
    assert_same_predictions(ours, theirs)
    torch.distributed.barrier()
    del ours, theirs  # they hold the group, whose threads abort the process if they outlive the interpreter
    gc.collect()
    torch.distributed.destroy_process_group()
