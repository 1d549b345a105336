"""OpenVINO GenAI and vLLM as peers, each driven by a program of drivers/ in its own interpreter."""

import contextlib
import json
import subprocess
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .cases import CASES, SHARED_GGUF, Workload
from .drivers.timing import Setup
from .engines import Figures
from .models import HYBRID, Config, Model
from .system import BenchError, has_bf16_instructions, replacing, run, say, stamp, started, tail

Settings = dict[str, Any]

PACKAGE = Path(__file__).resolve().parent
# Neither engine may report its use or reach a hub. OpenVINO's telemetry is off where CI is true.
VARIABLES = {
    "PYTHONPATH": str(PACKAGE.parent),
    "CI": "true",
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}
# Each sequence gets this much room beyond its tokens, for engines that allocate large blocks.
SPARE_TOKENS = 256


def _state_room(config: Config) -> int:
    """Two f32 states for every layer, since vLLM pads states and KV blocks to one large size."""
    if config["model_type"] != HYBRID:
        return 0
    head: int = config["linear_key_head_dim"] * config["linear_value_head_dim"]
    num_heads: int = config["num_hidden_layers"] * config["linear_num_value_heads"]
    return 2 * 4 * num_heads * head


class Driver:
    """A loaded engine, which waits for workloads until it is closed."""

    def __init__(self, name: str, command: list[object], variables: dict[str, str]) -> None:
        self._name = name
        with contextlib.ExitStack() as stack:
            self._log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            self._process = stack.enter_context(started(command, self._log, variables))
            self.close = stack.pop_all().close

    def measure(self, workload: Workload) -> Figures:
        assert self._process.stdin and self._process.stdout
        sizes = {"prompt": workload.prompt, "generate": workload.generate, "batch": workload.batch}
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(sizes), file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith('{"prefill_tokens_per_s"'):  # Imports can print too.
                figures: Figures = json.loads(line)
                return figures
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=10)  # Python prints the error after it closes the pipe.
        self._log.seek(0)
        raise BenchError(f"{self._name} ended without a result:\n{tail(self._log.read())}")


class PythonPeer:
    """Keeps each variant loaded between runs, since loading takes longer than most of them."""

    name: str
    module: str  # What its driver imports.
    driver: str

    def __init__(self, path: Path, flags: list[str], model: Model, threads: int) -> None:
        """`path` is an interpreter or a virtual environment. Each flag is KEY=VALUE."""
        self._python = path / "bin/python" if path.is_dir() else path
        self._model, self._threads = model, threads
        self._overrides = dict(self._setting(flag) for flag in flags)
        self._drivers: dict[str, Driver] = {}
        self._version = self._installed_version()
        self.description = f"{self._version}, `{' '.join(flags)}`" if flags else self._version
        drivers = (PACKAGE / "drivers").glob("*.py")
        self.build = stamp(drivers, str(self._python), self.description)

    def measure(self, workload: Workload, variant: str) -> Figures:
        if variant not in self._drivers:
            setup = self._setup(*self._load_arguments(workload.weights, variant))
            command = [*self._command(self.driver), json.dumps(asdict(setup))]
            self._drivers[variant] = Driver(f"{self.name} ({variant})", command, self._variables())
        return self._drivers[variant].measure(workload)

    def unload(self, variant: str) -> None:
        if driver := self._drivers.pop(variant, None):
            driver.close()

    def close(self) -> None:
        for variant in list(self._drivers):
            self.unload(variant)

    def _load_arguments(self, weights: str, variant: str) -> tuple[Path, Settings]:
        raise NotImplementedError

    def _variables(self) -> dict[str, str]:
        threads = str(self._threads)
        return VARIABLES | {"OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": threads}

    def _command(self, driver: str) -> list[object]:
        return [self._python, "-m", f"{PACKAGE.name}.drivers.{driver}"]

    def _setup(self, folder: Path, settings: Settings) -> Setup:
        config = self._model.config()
        kv_width = config["num_key_value_heads"] * config["head_dim"]
        sizes = [(case.workload.batch, case.workload.prompt + SPARE_TOKENS) for case in CASES]
        return Setup(
            folder=str(folder),
            threads=self._threads,
            settings=settings | self._overrides,
            vocab_size=config["vocab_size"],
            max_context=min(config["max_position_embeddings"], max(size for _, size in sizes)),
            pool_tokens=max(batch * size for batch, size in sizes),
            kv_bytes_per_token=config["num_hidden_layers"] * 2 * kv_width * 2,
            max_batch=max(batch for batch, _ in sizes),
            state_bytes_per_sequence=_state_room(config),
        )

    def _setting(self, flag: str) -> tuple[str, Any]:
        key, _, value = flag.partition("=")
        if not key or not value:
            raise BenchError(f"--peer-flags for {self.name} takes KEY=VALUE, not {flag}")
        try:
            return key, json.loads(value)
        except ValueError:
            return key, value

    def _installed_version(self) -> str:
        # Importing the module takes many seconds, and builds go by several package names.
        code = (
            "import importlib.metadata as m; "
            f"name = m.packages_distributions()['{self.module}'][0]; print(name, m.version(name))"
        )
        result = run(self._python, "-c", code, check=False) if self._python.is_file() else None
        if result is None or result.returncode != 0:
            raise BenchError(
                f"{self._python} is not a Python that has {self.module}; give "
                f"--{self.name.lower()} the virtual environment or interpreter that has it"
            )
        return result.stdout.strip()


class OpenVino(PythonPeer):
    name, module, driver = "OpenVINO", "openvino_genai", "time_openvino"

    def variants(self, weights: str) -> list[str]:
        return list(self._variants(weights))

    def prepare(self, weights: str) -> None:
        for weight_format, _ in self._variants(weights).values():
            self._exported(weight_format)

    def _load_arguments(self, weights: str, variant: str) -> tuple[Path, Settings]:
        weight_format, settings = self._variants(weights)[variant]
        return self._exported(weight_format), settings

    def _variants(self, weights: str) -> dict[str, tuple[str, Settings]]:
        """The weight format and the properties of each variant."""
        kv_16_bits = "bf16" if has_bf16_instructions() else "f16"
        if weights == SHARED_GGUF:
            return {}
        if weights == "auto":
            return {f"16-bit, {kv_16_bits} KV": ("16-bit", {"KV_CACHE_PRECISION": kv_16_bits})}
        variants = {}
        for weight_format, kv, group in [
            (f"{weights}_asym", "u8", 32),  # OpenVINO's defaults.
            (f"{weights}_asym", kv_16_bits, 32),
            (f"{weights}_asym", kv_16_bits, 0),
            (f"{weights}_sym", kv_16_bits, 64),
        ]:
            inputs = f"int8 inputs in groups of {group}" if group else "float inputs"
            settings = {"KV_CACHE_PRECISION": kv, "DYNAMIC_QUANTIZATION_GROUP_SIZE": str(group)}
            variants[f"{weight_format}, {kv} KV, {inputs}"] = weight_format, settings
        return variants

    def _exported(self, weight_format: str) -> Path:
        folder = self._model.cache / f"openvino-{weight_format}-{stamp([], self._version)}"
        if not folder.exists():
            source = self._model.folder if weight_format == "16-bit" else self._exported("16-bit")
            say(f"writing {folder}")
            with replacing(folder) as partial:
                command = self._command("export_openvino")
                run(*command, weight_format, source, partial, variables=VARIABLES)
        return folder


class Vllm(PythonPeer):
    name, module, driver = "vLLM", "vllm", "time_vllm"

    def variants(self, weights: str) -> list[str]:
        """vLLM does not quantise a checkpoint for the CPU, so it runs only the 16-bit cases."""
        is_eager = self._overrides.get("enforce_eager", True)
        return [f"bf16, {'eager' if is_eager else 'compiled'}"] if weights == "auto" else []

    def prepare(self, weights: str) -> None:
        """It reads the checkpoint itself."""

    def _load_arguments(self, weights: str, variant: str) -> tuple[Path, Settings]:
        return self._model.folder, {"dtype": "bfloat16", "enforce_eager": True}

    def _variables(self) -> dict[str, str]:
        return super()._variables() | {
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # Otherwise it sets its own number of threads.
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
