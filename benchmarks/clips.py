"""wav2vec2 on clips of different lengths, nested against padded: `python -m benchmarks.clips`."""

from __future__ import annotations

from functools import partial

import torch
from transformers import AutoModelForCTC

from hf_nested import nested_tensor
from hf_nested.bench.contenders import patched
from hf_nested.bench.measure import median_seconds

CHECKPOINT, RATE, SECONDS = "facebook/wav2vec2-base-960h", 16_000, (1.2, 2.0, 2.9, 3.5, 4.4, 9.0)


@torch.inference_mode()
def main() -> None:
    stock, generator = AutoModelForCTC.from_pretrained(CHECKPOINT), torch.Generator().manual_seed(0)
    clips = nested_tensor([torch.randn(int(length * RATE), generator=generator) for length in SECONDS])
    models = {f"nested, matmul {route}": patched(lambda model: model, route, stock) for route in ("auto", "torch")}
    runs = {"padded": partial(stock, clips.tensor)} | {name: partial(model, clips) for name, model in models.items()}
    alone = [stock(clip[None]).logits[0] for clip in clips]
    seconds = median_seconds({name: [run] for name, run in runs.items()}, rounds=3)
    print(f"padded / real samples: {max(SECONDS) * len(SECONDS) / sum(SECONDS):.2f}")
    for name, run in runs.items():
        error = max(float((ours[: len(x)] - x).norm() / x.norm()) for ours, x in zip(run().logits, alone))
        print(f"{name}: {seconds['padded'] / seconds[name]:.2f} × padded, error against each clip alone {error:.0e}")


if __name__ == "__main__":
    main()
