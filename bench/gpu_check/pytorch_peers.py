"""Times a plain PyTorch Llama in bf16, with its own attention kernels. Prints milliseconds."""

import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn import functional

from gpu_check.checkpoints import Shape


def noise(*size: int) -> torch.Tensor:
    return torch.randn(size, device="cuda", dtype=torch.bfloat16) / size[-1] ** 0.5


def milliseconds(work: Callable[[], object]) -> float:
    """The median time of `work`, replayed as a CUDA graph."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    times = []
    for _ in range(5):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return float(statistics.median(times))


class Llama:
    """Its KV is dense, and it leaves out RoPE and sampling, all of which flatters it."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        hidden, mlp = shape.hidden_size, shape.intermediate_size
        self.heads = [shape.num_attention_heads, *[shape.num_key_value_heads] * 2]
        sizes = [
            (sum(self.heads) * shape.head_dim, hidden),
            (hidden, self.heads[0] * shape.head_dim),
            (2 * mlp, hidden),
            (hidden, mlp),
        ]
        self.layers = [[noise(*size) for size in sizes] for _ in range(shape.num_hidden_layers)]
        self.head = noise(shape.vocab_size, hidden)

    def time_step(self, batch: int, num_new: int, num_past: int) -> float:
        """Either a whole prompt, with no past, or one new token for each sequence."""
        shape = self.shape
        size = (2, batch, shape.num_key_value_heads, num_past + num_new, shape.head_dim)
        caches = [noise(*size) for _ in self.layers]
        inputs = noise(batch, num_new, shape.hidden_size)

        def project(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
            return functional.rms_norm(x, [shape.hidden_size]) @ weights.T

        def step() -> torch.Tensor:
            x = inputs
            for (qkv, out, gate_up, down), cache in zip(self.layers, caches, strict=True):
                heads = project(x, qkv).unflatten(-1, (-1, shape.head_dim)).transpose(1, 2)
                queries, cache[0, :, :, num_past:], cache[1, :, :, num_past:] = heads.split(
                    self.heads, 1
                )
                attended = functional.scaled_dot_product_attention(
                    queries, cache[0], cache[1], is_causal=num_past == 0, enable_gqa=True
                )
                x = x + attended.transpose(1, 2).flatten(2) @ out.T
                gate, up = project(x, gate_up).chunk(2, -1)
                x = x + (functional.silu(gate) * up) @ down.T
            return project(x[:, -1], self.head).argmax(-1)

        return milliseconds(step)


def main() -> None:
    question = json.loads(Path(sys.argv[1]).read_text())
    with torch.inference_mode():
        model = Llama(Shape(**question["shape"]))
        print(
            json.dumps({name: model.time_step(*case) for name, case in question["cases"].items()})
        )


if __name__ == "__main__":
    main()
