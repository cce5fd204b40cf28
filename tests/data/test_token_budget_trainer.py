"""`use_token_budget`, against plain steps of the stock model on each step's examples as one padded batch."""

import os
import subprocess
import sys

import pytest
import torch
from transformers import Trainer, TrainingArguments

from hf_nested import NestedCollator, TokenBudgetSampler, use_token_budget
from tests import tiny

BUDGET, RATE, SEED, EPOCHS = 24, 0.01, 7, 2


def setup(model_type="llama", head="LM"):
    torch.manual_seed(0)
    stock, patched = tiny.pair(model_type, head)
    return stock, patched, tiny.examples(stock, torch.randint(2, 20, (21,)).tolist())


def trainer_of(folder, model, rows, options=None, **settings):
    defaults = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    defaults |= {"num_train_epochs": EPOCHS, "seed": SEED, "gradient_accumulation_steps": 3, "logging_steps": 1}
    defaults |= {"save_strategy": "no", "report_to": [], "use_cpu": True, "disable_tqdm": True}
    arguments = TrainingArguments(str(folder), **defaults | settings)
    return use_token_budget(Trainer(model, arguments, NestedCollator(), rows, **options or {}), BUDGET)


def losses(trainer):
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def assert_follows_plain_steps(trainer, stock, rows):
    trainer.train()
    processes, expected = trainer.args.world_size, []
    lengths = [tiny.nested([row])["input_ids"].values().numel() for row in rows]
    sampler = TokenBudgetSampler(lengths, BUDGET, seed=SEED, num_replicas=processes)
    optimizer, size = torch.optim.SGD(stock.parameters(), RATE), processes * trainer.args.gradient_accumulation_steps
    for _ in range(EPOCHS):
        batches = list(sampler)
        for start in range(0, len(batches), size):
            loss = stock(**tiny.padded([rows[i] for batch in batches[start : start + size] for i in batch])).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            expected.append(loss.item())
    tiny.assert_close(losses(trainer), torch.tensor(expected))
    tiny.assert_close(trainer.model.state_dict(), stock.state_dict())


@pytest.mark.parametrize(
    ("model_type", "head"),
    [
        ("llama", "LM"),
        ("gpt2", "LM"),
        ("llama", "SequenceClassification"),
        ("bert", "LM"),
        ("bert", "SequenceClassification"),
        ("roberta", "TokenClassification"),
    ],
)
def test_a_step_is_the_mean_over_its_labels(tmp_path, model_type, head):
    stock, patched, rows = setup(model_type, head)
    assert_follows_plain_steps(trainer_of(tmp_path, patched, rows), stock, rows)


def test_regression_targets_weigh_by_example(tmp_path):
    stock, patched, rows = setup("distilbert", "SequenceClassification")
    rows = [row | {"labels": torch.rand(3)} for row in rows]
    assert_follows_plain_steps(trainer_of(tmp_path, patched, rows), stock, rows)


@pytest.mark.parametrize("model_type", ["llama", "bert"])
def test_a_batch_without_labels_adds_nothing(tmp_path, model_type):
    stock, patched, rows = setup(model_type)
    rows[0] = {"input_ids": torch.full((BUDGET,), 5), "labels": torch.full((BUDGET,), -100)}
    assert_follows_plain_steps(trainer_of(tmp_path, patched, rows, gradient_accumulation_steps=5), stock, rows)


def test_a_loss_function_of_the_users_gets_the_count(tmp_path):
    def summed(outputs, labels, num_items_in_batch):
        logits, labels = outputs.logits[:, :-1].values(), labels[:, 1:].values()
        return torch.nn.functional.cross_entropy(logits, labels, reduction="sum") / num_items_in_batch

    stock, patched, rows = setup()
    assert_follows_plain_steps(trainer_of(tmp_path, patched, rows, {"compute_loss_func": summed}), stock, rows)


def test_a_dataset_with_other_columns_workers_and_evaluation(tmp_path):
    datasets = pytest.importorskip("datasets")
    stock, patched, rows = setup()
    dataset = datasets.Dataset.from_list([{name: x.tolist() for name, x in row.items()} | {"id": "a"} for row in rows])
    settings = {"dataloader_num_workers": 1, "eval_strategy": "epoch"}
    trainer = trainer_of(tmp_path, patched, dataset, {"eval_dataset": rows[:4]}, **settings)
    assert_follows_plain_steps(trainer, stock, rows)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(stock(**tiny.padded(rows[:4])).loss.item(), rel=1e-4)


def assert_resumes(folder):
    whole = trainer_of(folder, *setup()[1:], save_strategy="steps", save_steps=1, num_train_epochs=3)
    whole.train()
    steps = whole.state.max_steps // 3
    for step in (1, steps, steps + 1):  # inside the first epoch, at its end, and inside the second
        resumed = trainer_of(folder, *setup()[1:], num_train_epochs=3)
        resumed.train(resume_from_checkpoint=f"{folder}/checkpoint-{step}")
        tiny.assert_close(losses(resumed), losses(whole))


def test_a_resumed_run_continues_where_it_stopped(tmp_path):
    assert_resumes(tmp_path)


def test_lengths_that_cannot_be_known_are_asked_for(tmp_path):
    _, patched, rows = setup()
    with pytest.raises(ValueError, match="pass lengths="):
        trainer_of(tmp_path, patched, [{"text": "a"}])
    with pytest.raises(ValueError, match="2 lengths for 21"):
        use_token_budget(trainer_of(tmp_path, patched, rows), BUDGET, [1, 2])
    with pytest.raises(ValueError, match="train_dataset"):
        trainer_of(tmp_path, patched, None)


def test_all_choices_count_towards_the_budget(tmp_path):
    _, patched, _ = setup("bert", "MultipleChoice")
    batches = trainer_of(tmp_path, patched, tiny.examples(patched, [5] * 6)).get_train_dataloader()
    assert [batch["input_ids"].values().numel() for batch in batches] == [BUDGET] * 3


def test_two_processes(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    module = "tests.data.test_token_budget_trainer"
    subprocess.run([*launch, "--master-port=29631", "-m", module, str(tmp_path)], check=True, timeout=300)


if __name__ == "__main__":  # in each of two processes
    for kind in (("llama", "LM"), ("bert", "SequenceClassification")):
        stock, patched, rows = setup(*kind)
        trainer = trainer_of(sys.argv[1], patched, rows, ddp_backend="gloo", gradient_accumulation_steps=2)
        assert trainer.args.world_size == TokenBudgetSampler([1, 1], 1).num_replicas == 2
        assert_follows_plain_steps(trainer, stock, rows)
    assert_resumes(sys.argv[1])
    torch.distributed.barrier()
    os._exit(0)  # gloo's threads sometimes abort an interpreter that is shutting down
