"""Summarisation with an encoder-decoder, scored on the summaries that it generates.

python -m examples.summarisation configs/examples/summarisation.yaml
"""

from collections import Counter
from typing import Any

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, Seq2SeqTrainer, Seq2SeqTrainingArguments

from examples.common import read_data, read_settings
from hf_nested import NestedCollator, patch_model


def main(settings: Any) -> dict[str, float]:
    arguments = Seq2SeqTrainingArguments(predict_with_generate=True, **settings.training)
    data = read_data(settings, document=str, summary=str)
    tokenizer = AutoTokenizer.from_pretrained(settings.model)

    def tokenize(row: dict[str, str]) -> dict[str, list[int]]:
        source = tokenizer(settings.prefix + row["document"], truncation=True, max_length=settings.max_length)
        target = tokenizer(text_target=row["summary"], truncation=True, max_length=arguments.generation_max_length)
        return {"input_ids": source["input_ids"], "labels": target["input_ids"]}

    def words(ids: Any) -> Counter[str]:
        return Counter(tokenizer.decode(ids[ids != -100], skip_special_tokens=True).lower().split())

    def word_overlap(result: Any) -> dict[str, float]:
        pairs = [(words(made), words(wanted)) for made, wanted in zip(result.predictions, result.label_ids)]
        return {"word_f1": sum(2 * (a & b).total() / max((a + b).total(), 1) for a, b in pairs) / len(pairs)}

    splits = data.map(tokenize).train_test_split(settings.held_out, seed=arguments.seed)
    model = patch_model(AutoModelForSeq2SeqLM.from_pretrained(settings.model))
    trainer = Seq2SeqTrainer(
        model, arguments, NestedCollator(), splits["train"], splits["test"], tokenizer, compute_metrics=word_overlap
    )
    trainer.train()
    trainer.save_model()
    return trainer.evaluate()


if __name__ == "__main__":
    print(main(read_settings()))
