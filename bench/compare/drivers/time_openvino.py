"""Times OpenVINO GenAI's ContinuousBatchingPipeline. The settings are CPU plugin properties."""

from typing import Any

import numpy as np
import openvino
import openvino_genai

from .timing import Setup, serve

BLOCK_TOKENS = 32  # Fixed by the CPU plugin.


class Pipeline:
    def __init__(self, setup: Setup) -> None:
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.enable_prefix_caching = False
        scheduler.dynamic_split_fuse = False  # Every prompt runs before any sequence decodes.
        scheduler.max_num_batched_tokens = setup.max_context
        scheduler.num_kv_blocks = setup.pool_tokens // BLOCK_TOKENS
        properties = {"INFERENCE_NUM_THREADS": setup.threads, **setup.settings}
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(
            setup.folder, scheduler, "CPU", properties
        )
        self._handles: list[Any] = []
        self._num_submitted = 0

    def submit(self, prompt: list[int], num_new_tokens: int) -> None:
        if not self.is_busy():
            self._handles.clear()
        # The end-of-sequence token is ignored, but a request without one is refused, and Qwen3.5
        # has no default.
        config = openvino_genai.GenerationConfig(
            max_new_tokens=num_new_tokens, ignore_eos=True, eos_token_id=0
        )
        ids = openvino.Tensor(np.array([prompt], np.int64))
        self._handles.append(self._pipeline.add_request(self._num_submitted, ids, config))
        self._num_submitted += 1

    def step(self) -> int:
        self._pipeline.step()
        outputs = [handle.read() for handle in self._handles if handle.can_read()]
        return sum(len(choice.generated_ids) for output in outputs for choice in output.values())

    def is_busy(self) -> bool:
        return bool(self._pipeline.has_non_finished_requests())


if __name__ == "__main__":
    serve(Pipeline)
