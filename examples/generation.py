"""Batched generation. Nested prompts need no pad token and no padding side.

python -m examples.generation configs/examples/generation.yaml
"""

from typing import Any

from accelerate import PartialState
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.common import read_data, read_settings, write_lines
from hf_nested import nested_tensor, patch_model


def main(settings: Any) -> None:
    prompts = list(read_data(settings, prompt=str)["prompt"])
    tokenizer = AutoTokenizer.from_pretrained(settings.model)
    model = AutoModelForCausalLM.from_pretrained(settings.model, dtype=settings.dtype)
    model = patch_model(model.to(PartialState().device))
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    tokens = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

    answers = []
    for start in range(0, len(tokens), settings.batch_size):
        batch = tokens[start : start + settings.batch_size]
        sequences = model.generate(nested_tensor(batch, device=model.device), **settings.generate)
        answers += [tokenizer.decode(ids[len(own) :], skip_special_tokens=True) for ids, own in zip(sequences, batch)]
    write_lines(settings.output, [{"prompt": p, "answer": a} for p, a in zip(prompts, answers, strict=True)])


if __name__ == "__main__":
    main(read_settings())
