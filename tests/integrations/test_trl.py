"""TRL's trainers on a patched model log what they log on a stock one, and end with the same weights."""

import copy

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import DataCollatorForLanguageModeling

from hf_nested import patch_model
from tests import tiny
from tests.integrations import common
from tests.integrations.common import assert_same_training, texts


def columns(**seeds):
    return Dataset.from_dict({name: [f" {text}" for text in texts(16, seed)] for name, seed in seeds.items()})


def trainers(name, folder, data, model_type="llama", head="LM", lora=False, options=None, patch=True, **settings):
    """One on a patched model, and one on the stock model."""
    stock = tiny.build(model_type, head, num_labels=1)
    stock.save_pretrained(folder / "model")  # TRL loads its reference model from where the model came from
    stock.config._name_or_path = str(folder / "model")
    for model in (patch_model(copy.deepcopy(stock)) if patch else copy.deepcopy(stock), stock):
        torch.manual_seed(0)
        arguments = getattr(trl, f"{name}Config")(str(folder), **common.TRAINING | settings)
        extra = {"peft_config": LoraConfig(target_modules="all-linear")} if lora else {}
        yield getattr(trl, f"{name}Trainer")(
            model=model,
            args=arguments,
            train_dataset=data,
            eval_dataset=data,
            processing_class=common.tokenizer(),
            **extra | (options or {}),
        )


@pytest.mark.parametrize(
    "settings",
    [
        {"eval_strategy": "steps", "eval_steps": 3},
        {"lora": True, "gradient_accumulation_steps": 2, "gradient_checkpointing": False},
        {"padding_free": True, "max_length": None},
        {"padding_free": True, "max_length": None, "pad_to_multiple_of": 8, "model_type": "gemma2", "lora": True},
        {"packing": True, "max_length": 32, "model_type": "mistral"},
        {"packing": True, "max_length": 32, "model_type": "gpt2", "loss_type": "dft"},
        {"label_smoothing_factor": 0.1},
    ],
    ids=str,
)
def test_sft(tmp_path, attended, settings):
    assert_same_training(*trainers("SFT", tmp_path, columns(prompt=0, completion=1), **settings))
    assert any(len(set(lengths)) > 1 for lengths in attended)


def test_sft_with_a_loss_that_reads_left_padding(tmp_path):
    """Each row's first label is predicted from the padding before it."""
    collator = DataCollatorForLanguageModeling(common.tokenizer(padding_side="left"), mlm=False)
    data = Dataset.from_dict({"input_ids": common.tokenizer()(texts(16))["input_ids"]})
    settings = {"options": {"data_collator": collator}, "dataset_kwargs": {"skip_prepare_dataset": True}}
    assert_same_training(*trainers("SFT", tmp_path, data, **settings))


@pytest.mark.parametrize(
    "settings",
    [{}, {"lora": True, "loss_type": ["ipo", "sft"], "use_weighting": True}, {"precompute_ref_log_probs": True}],
    ids=str,
)
def test_dpo(tmp_path, attended, settings):
    assert_same_training(*trainers("DPO", tmp_path, columns(prompt=0, chosen=1, rejected=2), **settings))
    assert attended


@pytest.mark.parametrize("model_type", ["qwen3", "bert"])
def test_reward_modelling(tmp_path, attended, model_type):
    data = columns(prompt=0, chosen=1, rejected=2)
    assert_same_training(*trainers("Reward", tmp_path, data, model_type, "SequenceClassification"))
    assert attended


@pytest.mark.parametrize("settings", [{"beta": 0.1, "temperature": 0.8}, {"lora": True, "num_iterations": 2}], ids=str)
def test_grpo_samples_the_same_completions(tmp_path, attended, settings):
    sampled = []

    def reward(completions, **_):
        sampled.append(completions)
        return [len(set(text)) / 10 for text in completions]

    settings = settings | {"options": {"reward_funcs": reward}, "num_generations": 2, "max_completion_length": 9}
    assert_same_training(*trainers("GRPO", tmp_path, columns(prompt=0), **settings))
    half = len(sampled) // 2
    assert half and sampled[:half] == sampled[half:] and attended
