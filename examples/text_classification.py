"""Text classification.

python -m examples.text_classification configs/examples/text_classification.yaml
"""

from typing import Any

from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

from examples.common import read_data, read_settings
from hf_nested import NestedCollator, patch_model


def accuracy(result: Any) -> dict[str, float]:
    return {"accuracy": (result.predictions.argmax(-1) == result.label_ids).mean()}


def main(settings: Any) -> dict[str, float]:
    arguments = TrainingArguments(**settings.training)
    set_seed(arguments.seed)
    data = read_data(settings, text=str, label=str).class_encode_column("label")
    names = data.features["label"].names
    tokenizer = AutoTokenizer.from_pretrained(settings.model)
    data = data.map(lambda rows: tokenizer(rows["text"], truncation=True, max_length=settings.max_length), batched=True)
    splits = data.train_test_split(settings.held_out, seed=arguments.seed)

    labels = {"id2label": dict(enumerate(names)), "label2id": {name: index for index, name in enumerate(names)}}
    model = patch_model(AutoModelForSequenceClassification.from_pretrained(settings.model, **labels))
    trainer = Trainer(
        model, arguments, NestedCollator(), splits["train"], splits["test"], tokenizer, compute_metrics=accuracy
    )
    trainer.train()
    trainer.save_model()
    return trainer.evaluate()


if __name__ == "__main__":
    print(main(read_settings()))
