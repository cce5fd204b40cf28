"""Instruction tuning with LoRA. The loss counts the answers only.

python -m examples.instruction_tuning configs/examples/instruction_tuning.yaml
"""

from typing import Any

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

from examples.common import read_data, read_settings
from hf_nested import NestedCollator, patch_model


def main(settings: Any) -> dict[str, float]:
    arguments = TrainingArguments(**settings.training)
    set_seed(arguments.seed)
    data = read_data(settings, prompt=str, answer=str)
    tokenizer = AutoTokenizer.from_pretrained(settings.model)

    def tokenize(row: dict[str, str]) -> dict[str, list[int]]:
        chat = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["answer"]}]
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template(chat)["input_ids"]
        labels = [-100] * len(prompt) + ids[len(prompt) :]
        return {"input_ids": ids[: settings.max_length], "labels": labels[: settings.max_length]}

    data = data.map(tokenize).filter(lambda row: max(row["labels"]) >= 0)  # a long prompt may leave no answer
    splits = data.train_test_split(settings.held_out, seed=arguments.seed)
    model = AutoModelForCausalLM.from_pretrained(settings.model, dtype=settings.dtype)
    model = get_peft_model(patch_model(model), LoraConfig(task_type="CAUSAL_LM", **settings.lora))
    trainer = Trainer(model, arguments, NestedCollator(), splits["train"], splits["test"], tokenizer)
    trainer.train()
    trainer.save_model()
    return trainer.evaluate()


if __name__ == "__main__":
    print(main(read_settings()))
