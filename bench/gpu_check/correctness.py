"""The first part: whether the GPU computes the right values."""

from collections.abc import Iterator

from gpu_check.checkpoints import random_prompt
from gpu_check.machine import Machine, Skip, expect
from gpu_check.report import Step
from gpu_check.worker import ROUNDING_TOLERANCE, Worker, distance, logprobs_of

# The CPU also rounds the inputs of a quantised product to 8 bits, which the GPU does not.
CPU_TOLERANCE = 0.1


def _run_tests(machine: Machine, pattern: str, *wrapper: object) -> str:
    pattern = "*EmbedCanAdd*" if machine.sizes.is_tiny else pattern
    command = (machine.program("cuda_test"), "--gtest_brief=1", f"--gtest_filter={pattern}")
    output = machine.run(*wrapper, *command, seconds=180)
    expect("[  PASSED  ] 0 tests" not in output, f"{output}\nno test has run")
    return output


def doctor(machine: Machine) -> Iterator[str]:
    """The versions and the devices, as `kvrelay doctor` finds them."""
    yield machine.run(machine.program("kvrelay"), "doctor")


def kernels(machine: Machine) -> Iterator[str]:
    """Each kernel against a float64 loop, and tiny models of each family against transformers."""
    yield _run_tests(machine, "*/cuda:CheckpointTest.*:QuantizedGpuTest.*:TensorParallelTest.*")


def sanitizer(machine: Machine) -> Iterator[str]:
    """Attention under compute-sanitizer, which finds stray accesses and races in shared memory."""
    if machine.sizes.is_tiny:
        raise Skip("--tiny is given")
    for tool in ("memcheck", "racecheck"):
        wrapper = (machine.tool("compute-sanitizer"), "--tool", tool, "--error-exitcode", 1)
        yield _run_tests(machine, "*AttentionTest.Matches*/cuda", *wrapper)


def logprobs(machine: Machine) -> Iterator[str]:
    """A worker's logprobs against those of transformers in f32, beside transformers in bf16."""
    shape, count = machine.sizes.shallow, machine.sizes.count
    num_new = max(16, count(128))
    sequences, found = [], []
    with Worker(machine, "decode", shape) as worker:
        for length in (count(2048), count(16384)):
            prompt = random_prompt(length, seed=length)
            # The second of two choices has forked the prompt's pages.
            choice = worker.generate(prompt, num_new, "-n", 2)["choices"][1]
            sequences.append(prompt + choice["token_ids"])
            found.append(worker.score(prompt) + logprobs_of(choice))
    question = {"model": str(machine.checkpoints.folder_of(shape)), "sequences": sequences}
    answer = machine.ask_pytorch("transformers_logprobs", question)

    yield f"{'root mean square error':36}{'kvrelay':>10}{'bf16':>10}"
    is_close = True
    for ours, exact, rounded in zip(found, answer["float32"], answer["bfloat16"], strict=True):
        first_new = len(ours) - num_new
        parts = {f"prompt of {first_new + 1}": slice(first_new), "then": slice(first_new, None)}
        for name, part in parts.items():
            error, allowed = distance(ours[part], exact[part]), distance(rounded[part], exact[part])
            yield f"{name:36}{error:10.4f}{allowed:10.4f}"
            is_close &= error < 1.5 * allowed
    expect(is_close, "kvrelay is further from f32 than rounding to bf16 explains")


def quantised(machine: Machine) -> Iterator[str]:
    """Quantised weights and KV on the GPU, against a CPU worker with the same flags."""
    shape, count = machine.sizes.narrow, machine.sizes.count
    prompt = random_prompt(count(1000), seed=1)
    for flags in ("--weights int8 --kv-dtype int8", "--weights int4", "--kv-dtype fp8"):
        with Worker(machine, "decode", shape, *flags.split()) as gpu:
            choice = gpu.generate(prompt, count(64))["choices"][0]
            found = gpu.score(prompt) + logprobs_of(choice)
        with Worker(machine, "decode", shape, *flags.split(), device="cpu") as cpu:
            expected = cpu.score(prompt + choice["token_ids"])
        cut = len(prompt) - 1
        errors = distance(found[:cut], expected[:cut]), distance(found[cut:], expected[cut:])
        yield f"{flags}: errors of {errors[0]:.4f} in the prompt and {errors[1]:.4f} after it"
        expect(max(errors) < CPU_TOLERANCE, f"the limit is {CPU_TOLERANCE}")


def ranks(machine: Machine) -> Iterator[str]:
    """A worker with --tensor-parallel 2, against one with a single GPU."""
    if machine.num_gpus < 2:
        raise Skip("the machine has only one GPU")
    shape, count = machine.sizes.shallow, machine.sizes.count
    prompt = random_prompt(count(4096), seed=2)
    with Worker(machine, "decode", shape, "--tensor-parallel", 2) as cut:
        yield f"{cut.log()}ready in {cut.start_seconds:.1f} s"
        choice = cut.generate(prompt, max(16, count(128)))["choices"][0]
        found = cut.score(prompt) + logprobs_of(choice)
    with Worker(machine, "decode", shape) as whole:
        error = distance(found, whole.score(prompt + choice["token_ids"]))
    yield f"an error of {error:.4f}"
    expect(error < ROUNDING_TOLERANCE, f"the limit is {ROUNDING_TOLERANCE}")


STEPS: list[Step] = [doctor, kernels, sanitizer, logprobs, quantised, ranks]
