"""Sentence embeddings. Without padding, mean pooling needs no mask.

python -m examples.embeddings configs/examples/embeddings.yaml
"""

from typing import Any

import torch
from accelerate import PartialState
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

from examples.common import read_data, read_settings, write_lines
from hf_nested import NestedCollator, patch_model


def main(settings: Any) -> None:
    texts = list(read_data(settings, text=str)["text"])
    tokenizer = AutoTokenizer.from_pretrained(settings.model)
    model = patch_model(AutoModel.from_pretrained(settings.model).to(PartialState().device))
    tokens = tokenizer(texts, truncation=True, max_length=settings.max_length)["input_ids"]

    vectors = []
    with torch.inference_mode():
        for batch in DataLoader(tokens, settings.batch_size, collate_fn=NestedCollator()):
            hidden = model(**batch.to(model.device)).last_hidden_state
            vectors += torch.nn.functional.normalize(hidden.mean(1)).tolist()
    write_lines(settings.output, [{"text": text, "embedding": vector} for text, vector in zip(texts, vectors)])


if __name__ == "__main__":
    main(read_settings())
