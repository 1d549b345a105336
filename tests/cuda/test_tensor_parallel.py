"""Workers with several emulated GPUs, against a worker on the CPU and against each other."""

import concurrent.futures
import itertools
import random
import signal

import pytest
from emulated import CPU, ask, assert_close, emulated, generate, need, start

import kvrelay
from harness.calls import ids
from harness.checkpoints import widened
from harness.processes import eventually
from harness.workers import run_worker, with_tokenizer

# The tiny model has 4 heads and 2 KV heads, so with 4 ranks each KV head is held twice.
SIZES = (1, 2, 4)
# Few graphs are captured for small steps, and so the workers start sooner.
SMALL = ("--max-batch", 3, "--prefill-chunk", 64, "--draft-tokens", 0)
DECODE = emulated("kvrelay-decode")


@pytest.fixture(autouse=True)
def nccl():
    need("nccl")


def start_ranks(fleet, role, size, *flags, **options):
    """The two roles use the same emulated GPUs, as if on two machines."""
    small, env = SMALL[:4] if role == "prefill" else SMALL, {"NCCL_HOSTID": role}
    return start(fleet, role, 0, "--tensor-parallel", size, *small, *flags, env=env, **options)


def await_link(prefill, decode, num_links=1):
    """Waits until the decode worker has its first link, and the prefill worker that many."""
    eventually(lambda: decode.metric("nccl_links_total") == 1)
    eventually(lambda: prefill.metric("nccl_links_total") == num_links)


def assert_hands_off_exactly(prefill, decode, prompt, folder):
    """Compares the two workers' files, and returns the bytes that the hand-off took over NCCL."""
    before = sum(sample.value for sample in decode.samples("kvrelay_nccl_bytes_total"))
    with decode.client(retry_timeout=0) as client:
        session = client.create_session()
        assert session.append(prompt).remote_tokens == len(prompt)
        session.save(folder / "arrived", page_size=16)
    kvrelay.save_prefill(prefill.grpc, prompt, folder / "computed")
    assert (folder / "arrived").read_bytes() == (folder / "computed").read_bytes()
    return sum(sample.value for sample in decode.samples("kvrelay_nccl_bytes_total")) - before


@pytest.mark.parametrize(("size", "weights"), [(2, "stored"), (4, "stored"), (4, "int8")])
def test_ranks_give_the_cpus_answer_with_overlapped_steps(fleet, size, weights):
    flags = () if weights == "stored" else ("--weights", weights, "--weight-cache", "off")
    decode = start_ranks(fleet, "decode", size, *flags)
    assert_close(ask(decode, n=2), ask(start(fleet, "decode", CPU, *flags)))
    assert decode.metric("overlapped_steps_total") > 0
    assert decode.stop(signal.SIGTERM) == 0
    assert f"on {size} x cuda-sm90" in decode.log()


def test_hand_offs_between_any_two_sizes_carry_exact_bytes_over_grpc_and_then_nccl(fleet, tmp_path):
    prefills = [start_ranks(fleet, "prefill", size) for size in SIZES]
    prompts = ([first, *ids(15)] for first in itertools.count(20))
    for prefill, size in itertools.product(prefills, SIZES):
        with start_ranks(fleet, "decode", size, "--page-size", 5, prefill=[prefill]) as decode:
            assert assert_hands_off_exactly(prefill, decode, next(prompts), tmp_path) == 0
            await_link(prefill, decode, num_links=SIZES.index(size) + 1)
            # 16 tokens of 3 layers have keys and values, in 2 heads of 32 halves.
            over_nccl = assert_hands_off_exactly(prefill, decode, next(prompts), tmp_path)
            assert over_nccl == 16 * 3 * 2 * 2 * 32 * 2


@pytest.mark.parametrize(
    ("model", "sizes"), [("qwen3_5_moe_text", (2, 1)), ("qwen3_5_text", (1, 2)), ("gemma4", (4, 2))]
)
def test_lanes_carry_recurrent_states_windows_and_int8_kv(fleet, tmp_path, model, sizes):
    # In bf16, these random routers would choose other experts on the GPU wherever two nearly tie.
    folder, flags = widened(with_tokenizer(model, tmp_path)), ("--kv-dtype", "int8")
    prefill = start_ranks(fleet, "prefill", sizes[0], *flags, model=folder)
    decode = start_ranks(fleet, "decode", sizes[1], *flags, prefill=[prefill], model=folder)
    on_cpu = start(fleet, "decode", CPU, *flags, model=folder)
    for first in (3, 4):
        prompt = [first + i * i % 61 for i in range(40)]
        reply, expected = (generate(worker, prompt, max_tokens=2) for worker in (decode, on_cpu))
        assert_close(reply, expected)
        await_link(prefill, decode)
    assert decode.metric("nccl_bytes_total") == reply.usage.kv_bytes_received > 0


def test_with_an_nccl_that_cannot_run_several_lanes_kv_goes_over_grpc(fleet, tmp_path):
    prefill = start_ranks(fleet, "prefill", 1, nccl_fault="old-version")
    decode = start_ranks(fleet, "decode", 2, prefill=[prefill], nccl_fault="old-version")
    assert assert_hands_off_exactly(prefill, decode, ids(16), tmp_path) == 0
    eventually(lambda: "needs a newer NCCL" in decode.log())


def test_a_file_is_the_same_whatever_size_of_worker_saves_it(fleet, tmp_path):
    def saved_again(worker):
        with worker.client() as client:
            session = client.create_session()
            session.load(tmp_path / "first")
            session.save(tmp_path / "again")
        return (tmp_path / "again").read_bytes()

    on_cpu = start(fleet, "decode", CPU)
    session = fleet.client(on_cpu).create_session()
    session.append(ids(21))
    session.save(tmp_path / "first")
    for size in (2, 4):
        assert saved_again(start_ranks(fleet, "decode", size)) == saved_again(on_cpu)


def test_overlapped_ranks_stay_right_as_requests_arrive_stop_and_are_preempted(fleet):
    prefill = start(fleet, "prefill", CPU)
    flags = ("--kv-memory", "36KiB", "--page-size", 4)
    decode = start_ranks(fleet, "decode", 2, *flags, prefill=[prefill])
    on_cpu = start(fleet, "decode", CPU)

    def check(seed):
        rng = random.Random(seed)
        prompt = [rng.randrange(10, 400) for _ in range(rng.randint(3, 9))]
        stop = [rng.choice("aeiou ")] if seed % 2 else []
        options = {"max_tokens": rng.randint(6, 20), "stop": stop, "ignore_eos": True}
        rows = generate(decode, prompt, **options).choices[0].logprobs
        # Near ties may go either way, so each token is checked after those that came before it.
        with on_cpu.client() as client:
            for row in rows:
                (expected,) = client.generate(prompt, max_tokens=1, logprobs=5).choices[0].logprobs
                assert row.logprob == pytest.approx(expected.top[row.token_id], abs=0.15)
                prompt.append(row.token_id)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(16)))
    assert decode.metric("overlapped_steps_total") > 10
    assert decode.metric("preemptions_total") > 0


@pytest.mark.parametrize("fault", ["no-all-reduce", "misordered"])
def test_a_wrong_collective_stops_the_start(fault):
    env = {"KVRELAY_EMULATED_NCCL": fault, "CUDA_VISIBLE_DEVICES": "0,1"}
    result = run_worker("decode", "--tensor-parallel", 2, *SMALL, program=DECODE, env=env)
    assert result.returncode == 1
    assert "disagree after a forward pass" in result.stderr


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("rank-error", "rank 1 of 2 has failed"), ("rank-hang", "--liveness-timeout")],
)
def test_a_rank_that_fails_or_hangs_ends_the_worker(fleet, fault, cause):
    decode = start_ranks(fleet, "decode", 2, "--liveness-timeout", 3, nccl_fault=fault)
    decode.send(signal.SIGUSR2)
    with pytest.raises(kvrelay.UnavailableError):
        ask(decode)
    assert decode.process.wait(10) == 1
    assert cause in decode.log()


def test_no_rank_keeps_a_graph_that_another_could_not_capture(fleet):
    env = {"KVRELAY_EMULATED_GPU": "instantiation_on_1", "CUDA_VISIBLE_DEVICES": "0,1"}
    decode = fleet.decode("--tensor-parallel", 2, *SMALL, program=DECODE, env=env)
    assert_close(ask(decode), ask(start(fleet, "decode", CPU)))
    assert "cannot record a CUDA graph" in decode.log()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tensor-parallel 3", "this model takes 1, 2, 4"),
        ("--tensor-parallel 4 --device cuda:1", "no GPU 4"),
        ("--tensor-parallel 2 --device cpu", "leave out --device cpu"),
        ("--tensor-parallel 2 --gpu-layers 1", "leave out --gpu-layers"),
    ],
)
def test_a_size_that_cannot_be_had_is_refused(flags, cause):
    result = run_worker("decode", *flags.split(), program=DECODE)
    assert result.returncode == 1
    assert cause in result.stderr
