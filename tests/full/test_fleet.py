"""The long runs of a fleet. With -rP each prints its figures."""

import collections
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import kvrelay
from harness.calls import GREEDY, answer_of, http, ids, user
from harness.chaos import HARMS, Chaos
from harness.checkpoints import deep_copy
from harness.paths import BIN
from harness.processes import Process, eventually
from harness.proxies import ByteProxy
from harness.workers import pages, targets

MIB = 1 << 20


def test_five_thousand_requests_get_their_undisturbed_answers(fleet, alone, tmp_path):
    seed = int(os.environ.get("KVRELAY_CHAOS_SEED", "2"))
    counts = Chaos(fleet, alone, seed, state=tmp_path, overlap="off").run(5400)
    print(dict(counts))
    assert counts["requests"] == 5400
    assert all(counts[event] for event in [*HARMS, "kill", "restart", "resumed", "fell back"])


def test_shared_prompts_and_pulls_get_their_undisturbed_answers(fleet, tmp_path):
    model = deep_copy(tmp_path / "model")
    alone = fleet.client(fleet.decode(model=model))
    seed = int(os.environ.get("KVRELAY_CHAOS_SEED", "3"))
    counts = Chaos(fleet, alone, seed, state=tmp_path, deep_model=model).run(600)
    print(dict(counts))
    assert all(counts[event] for event in [*HARMS, "kill", "shared", "pulled", "found damaged"])


def test_pings_keep_a_silent_call_open_and_end_one_whose_worker_has_vanished(fleet, alone):
    quiet, vanishing, spare = (fleet.decode() for _ in range(3))
    interaction = fleet.client(quiet, retry_timeout=0).interact(ids(5), **GREEDY)
    list(interaction)
    silence_ends = time.monotonic() + 60

    links = [fleet.enter_context(ByteProxy(vanishing)) for _ in range(2)]
    for link in links:
        link.plan("hold", 4000)
    options = {"seed": 1, "max_tokens": 1500, "ignore_eos": True}
    flags = ["--target", targets([links[1], spare]), "--prompt", "Once"]
    flags += ["--seed", 1, "--max-tokens", 1500, "--ignore-eos"]
    with Process(BIN / "kvrelay", "generate", *flags) as process:
        answer = answer_of(fleet.client(links[0], spare).stream("Once", **options))
        process.wait()
    assert answer == answer_of(alone.generate("Once", **options))
    assert process.stdout.rstrip("\n") == answer[0][1].rstrip("\n")
    assert spare.metric("requests_ended_total", outcome="ok") == 2

    time.sleep(max(0, silence_ends - time.monotonic()))
    interaction.inject("more")
    interaction.finish()


def test_memory_descriptors_and_threads_stay_flat_in_a_soak(fleet):
    seconds = 60 * float(os.environ.get("KVRELAY_SOAK_MINUTES", "20"))
    flags = (*pages(512), "--max-requests", 16, "--max-batch", 8)
    prefills = [fleet.prefill(*flags) for _ in range(2)]
    decodes = fleet.peers(2, *flags, prefill=prefills)
    workers, end = prefills + decodes, time.monotonic() + seconds

    def offer(number):
        """Sends every kind of call, faster than the workers can serve them."""
        counts = collections.Counter()
        clients = [fleet.client(worker) for worker in decodes]
        while time.monotonic() < end:
            turn = counts.total()
            one, other = clients[turn % 2], clients[1 - turn % 2]
            prompt = [number, turn % 1000, *ids(turn % 400)]
            try:
                if turn % 8 == 0:
                    session = one.create_session(ttl_seconds=20)
                    session.generate(user(f"Hello {turn}"), **GREEDY)
                    other.session(session.id).remove(1, 3)
                    session.delete()
                elif turn % 8 == 1:
                    next(one.stream(prompt, max_tokens=500))
                elif turn % 8 == 2:
                    body = {"prompt": prompt, "stream": True}
                    assert http(decodes[turn // 8 % 2].url + "/v1/completions", body)[0] in (
                        200,
                        429,
                    )
                else:
                    list(one.stream(prompt, n=1 + turn % 3, max_tokens=30))
                counts["served"] += 1
            except kvrelay.ResourceExhaustedError:
                counts["refused"] += 1
                time.sleep(0.2)
        return counts

    samples = []
    with ThreadPoolExecutor(48) as pool:
        load = [pool.submit(offer, number) for number in range(48)]
        while time.monotonic() < end and not any(each.done() for each in load):
            samples.append(
                [(w.memory_bytes() / MIB, w.num_descriptors(), w.num_threads()) for w in workers]
            )
            time.sleep(1)
        print(dict(sum((each.result() for each in load), collections.Counter())))
    for worker in workers:
        eventually(worker.is_idle, seconds=60)
    quarters = [np.median(part, axis=0) for part in np.array_split(np.array(samples), 4)]
    print(
        "MiB, descriptors and threads of each worker, by quarter:", np.round(quarters, 1).tolist()
    )
    # The first quarter fills the pools and the allocator's arenas.
    assert (quarters[3] <= quarters[1] * 1.03 + [1, 4, 6]).all()
