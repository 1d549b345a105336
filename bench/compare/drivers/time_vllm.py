"""Times vLLM's engine in this process. The settings are engine arguments."""

import itertools

import vllm
from vllm.sampling_params import RequestOutputKind

from .timing import Setup, serve


class Engine:
    def __init__(self, setup: Setup) -> None:
        kv_bytes = setup.pool_tokens * setup.kv_bytes_per_token
        state_bytes = setup.max_batch * setup.state_bytes_per_sequence
        arguments = {
            "model": setup.folder,
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
            "distributed_executor_backend": "uni",
            "async_scheduling": False,  # So that a step's tokens are that step's work.
            "max_model_len": setup.max_context,
            "max_num_seqs": setup.max_batch,
            "max_num_batched_tokens": setup.pool_tokens,  # All prompts run in the first step.
            "kv_cache_memory_bytes": kv_bytes + state_bytes,
            "gpu_memory_utilization": 0.1,  # Only checked against free memory, given the above.
        }
        self._engine = vllm.LLM(**arguments | setup.settings).llm_engine
        self._ids = itertools.count()

    def submit(self, prompt: list[int], num_new_tokens: int) -> None:
        sampling = vllm.SamplingParams(
            temperature=0,
            max_tokens=num_new_tokens,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        self._engine.add_request(str(next(self._ids)), {"prompt_token_ids": prompt}, sampling)

    def step(self) -> int:
        return sum(len(output.outputs[0].token_ids) for output in self._engine.step())

    def is_busy(self) -> bool:
        return bool(self._engine.has_unfinished_requests())


if __name__ == "__main__":
    serve(Engine)
