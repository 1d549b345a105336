"""Prints the logprobs that transformers gives some sequences, in f32 and in bf16."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

CHUNK_TOKENS = 2048  # The scores and the logits of a whole sequence would not fit.


def score(model: Any, sequence: list[int]) -> list[float]:
    tokens = torch.tensor([sequence], device=model.device)
    cache, logprobs = transformers.DynamicCache(), []
    for inputs, targets in zip(
        tokens[:, :-1].split(CHUNK_TOKENS, 1), tokens[:, 1:].split(CHUNK_TOKENS, 1), strict=True
    ):
        logits = model(inputs, past_key_values=cache).logits.float()
        logprobs += logits.log_softmax(-1).gather(-1, targets[..., None]).flatten().tolist()
    return logprobs


def main() -> None:
    question = json.loads(Path(sys.argv[1]).read_text())
    answer = {}
    for dtype in ("float32", "bfloat16"):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            question["model"], dtype=getattr(torch, dtype)
        ).to("cuda" if torch.cuda.is_available() else "cpu")
        with torch.inference_mode():
            answer[dtype] = [score(model, sequence) for sequence in question["sequences"]]
    print(json.dumps(answer))


if __name__ == "__main__":
    main()
