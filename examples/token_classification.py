"""Token classification. Each word's tag goes on its first token.

python -m examples.token_classification configs/examples/token_classification.yaml
"""

from typing import Any

from transformers import AutoModelForTokenClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

from examples.common import read_data, read_settings
from hf_nested import NestedCollator, patch_model


def accuracy(result: Any) -> dict[str, float]:
    """`Trainer` hands over padded arrays, as it does without the patch."""
    return {"accuracy": (result.predictions.argmax(-1) == result.label_ids)[result.label_ids != -100].mean()}


def main(settings: Any) -> dict[str, float]:
    arguments = TrainingArguments(**settings.training)
    set_seed(arguments.seed)
    data = read_data(settings, words=list, tags=list)
    ids = {name: index for index, name in enumerate(sorted({tag for tags in data["tags"] for tag in tags}))}
    tokenizer = AutoTokenizer.from_pretrained(settings.model)

    def tokenize(row: dict[str, list[str]]) -> dict[str, list[int]]:
        if len(row["words"]) != len(row["tags"]):
            raise SystemExit(f"{len(row['tags'])} tags for the {len(row['words'])} words of {row['words']}")
        tokens = tokenizer(row["words"], is_split_into_words=True, truncation=True, max_length=settings.max_length)
        words = tokens.word_ids()
        labels = [-100 if word in (None, last) else ids[row["tags"][word]] for word, last in zip(words, [None, *words])]
        return {**tokens, "labels": labels}

    splits = data.map(tokenize).train_test_split(settings.held_out, seed=arguments.seed)
    labels = {"id2label": dict(enumerate(ids)), "label2id": ids}
    model = patch_model(AutoModelForTokenClassification.from_pretrained(settings.model, **labels))
    trainer = Trainer(
        model, arguments, NestedCollator(), splits["train"], splits["test"], tokenizer, compute_metrics=accuracy
    )
    trainer.train()
    trainer.save_model()
    return trainer.evaluate()


if __name__ == "__main__":
    print(main(read_settings()))
