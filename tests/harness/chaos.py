"""Seeded requests against two prefill and two decode workers, while things go wrong."""

import collections
import contextlib
import functools
import itertools
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import kvrelay
from harness.calls import answer_of, command_json
from harness.paths import TINY
from harness.processes import eventually
from harness.proxies import ByteProxy
from harness.workers import pages, targets

STALL_SECONDS = 0.5
CLIENT_THREADS = 8
HARMS = ["freeze", "cut", "corrupt", "cut client", "damage cache"]


def random_request(rng, scale):
    # Some share a start, so that both prefix caches take part.
    start = random.Random(rng.randrange(6)).choices(
        range(1024), k=scale * rng.choice([0, 0, 40, 150])
    )
    prompt = start + rng.choices(
        range(1024), k=rng.choice([1, 16, 17, scale * rng.randint(1, 300)])
    )
    options = {"seed": rng.getrandbits(53), "max_tokens": rng.randint(1, 120)}
    options["ignore_eos"] = rng.random() < 0.8
    for name, values in {
        "n": [2, 4],
        "temperature": [0, 0.6, 1.4],
        "top_p": [0.9],
        "frequency_penalty": [0.7],
        "repetition_penalty": [1.3],
        "stop": [["the e", "ing"]],
        "priority": [-1, 1],
    }.items():
        if rng.random() < 0.3:
            options[name] = rng.choice(values)
    return prompt, options


class Chaos:
    """With a `deep_model` from deep_copy(), the workers choose where each prompt is computed.

    Otherwise they run the tiny model, and every prompt goes whole to a prefill worker.
    """

    def __init__(self, fleet, alone, seed, state, deep_model=None, overlap="on"):
        self.alone, self.seed = alone, seed
        self.prompt_scale = 3 if deep_model else 1
        self.cache = state / "cache"
        model = deep_model or TINY
        flags = (*pages(96 * (48 if deep_model else 1)), "--stall-timeout", STALL_SECONDS)
        flags += ("--drain-timeout", 4, "--cache-size", "64MiB" if deep_model else "2MiB")
        own = ("--prefill-chunk", 32, "--cache-dir", self.cache / "prefill")
        self.prefills = [fleet.prefill(*flags, *own, model=model) for _ in range(2)]
        self.links = [fleet.enter_context(ByteProxy(worker)) for worker in self.prefills]
        own = ("--remote-prefill-min", 8 if deep_model else 0, "--cache-dir", self.cache / "decode")
        own += ("--overlap", overlap)
        self.decodes = fleet.peers(2, *flags, *own, prefill=self.links, state=state, model=model)
        self.fronts = [fleet.enter_context(ByteProxy(worker)) for worker in self.decodes]
        self.workers = self.prefills + self.decodes
        self.counts = collections.Counter()
        self._numbers = itertools.count()
        self._rng = random.Random(seed)

    def run(self, num_requests):
        """Returns how often each event happened.

        A restart would hide a leak, so the last third of the requests runs without restarts.
        """
        self._phase(num_requests - num_requests // 3, [*HARMS, "kill", "kill", "restart"])
        self._phase(num_requests // 12, HARMS)
        before = [(worker.num_descriptors(), worker.num_threads()) for worker in self.workers]
        self._phase(num_requests // 3 - num_requests // 12, HARMS)
        for worker, (num_descriptors, num_threads) in zip(self.workers, before, strict=True):
            # A link that is down has no socket, and gRPC keeps a few threads as it sees fit.
            eventually(lambda w=worker, most=num_descriptors + 4: w.num_descriptors() <= most)
            eventually(lambda w=worker, most=num_threads + 4: w.num_threads() <= most)
        return self.counts

    def _phase(self, num_requests, faults):
        done = threading.Event()
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(CLIENT_THREADS + 2) as pool:
            clients = []
            for fronts in (self.fronts, self.fronts[::-1]):
                clients.append(
                    stack.enter_context(kvrelay.Client(targets(fronts), retry_timeout=60))
                )
                clients[-1].model_info()
            session_id = clients[0].create_session().id
            chat = pool.submit(self._chat, [client.session(session_id) for client in clients], done)
            harm = pool.submit(self._harm, faults, done)
            try:
                list(pool.map(lambda i: self._request(clients[i % 2]), range(num_requests)))
            finally:
                done.set()
                harm.result()  # a worker's death explains more than a request that it failed
            chat.result()
        for link in self.links:
            link.release()
        for worker in self.workers:  # A restart resets these, so they are lower bounds.
            self.counts["loaded"] += worker.metric("cache_loaded_pages_total")
            self.counts["found damaged"] += worker.metric("cache_disk_pages_total", event="damaged")
        for worker in self.decodes:
            self.counts["shared"] += worker.metric("shared_prefills_total")
            self.counts["overlapped"] += worker.metric("overlapped_steps_total")
            self.counts["pulled"] += worker.metric("prefix_pulls_total")
        for worker in self.workers:
            eventually(worker.is_idle)

    def _harm(self, faults, done):
        rng = self._rng
        for fault in itertools.chain.from_iterable(
            rng.sample(faults, len(faults)) for _ in itertools.count()
        ):
            for worker in self.workers:
                assert worker.process.returncode is None, worker.log()
            if done.wait(rng.uniform(0.02, 0.2)):
                return
            self.counts[fault] += 1
            worker = rng.choice(self.workers)
            if fault == "kill":
                assert worker.stop() == -signal.SIGKILL, worker.log()
                worker.start()
            elif fault == "restart":
                assert worker.stop(signal.SIGTERM) == 0, worker.log()
                worker.start()
            elif fault == "freeze":
                with worker.frozen():
                    time.sleep(rng.uniform(0.2, 2) * STALL_SECONDS)
            elif fault == "damage cache":
                self._damage_cache()
            elif fault == "cut client":
                rng.choice(self.fronts).plan("cut", rng.randrange(2000))
            else:
                rng.choice(self.links).plan(fault, rng.randrange(rng.choice([500, 200_000])))

    def _damage_cache(self):
        """Overwrites a byte, or cuts the file short, in a tenth of the cache's files."""
        for path in sorted(self.cache.glob("*/*")):
            if self._rng.random() < 0.1:
                with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
                    file.seek(self._rng.randrange(1 + path.stat().st_size))
                    self._rng.choice([file.truncate, functools.partial(file.write, b"?")])()

    def _chat(self, handles, done):
        """Appends to one session through each client in turn, so that it keeps moving."""
        expected = []
        for session in itertools.cycle(handles):
            if done.wait(0.05):
                break
            if len(expected) >= 200:
                change, expected = session.clear, []
            else:
                tokens = [len(expected)] * 2
                change, expected = functools.partial(session.append, tokens), expected + tokens
            # A call is aborted if a frozen worker holds the session for too long. An earlier try
            # of the same call may have taken effect, so the tokens decide whether to call again.
            while not self._succeeds(change) and self._tokens_of(session) != expected:
                pass
            assert self._tokens_of(session) == expected
            self.counts["session changes"] += 1
        while not self._succeeds(handles[0].delete):
            pass

    @staticmethod
    def _succeeds(call):
        with contextlib.suppress(kvrelay.AbortedError):
            call()
            return True
        return False

    @staticmethod
    def _tokens_of(session):
        while True:
            with contextlib.suppress(kvrelay.AbortedError):
                return session.contents().token_ids

    def _request(self, client):
        number = next(self._numbers)
        rng = random.Random(f"{self.seed}/{number}")
        if rng.random() < 0.25:
            self._cancel(client, rng)
        prompt, options = random_request(rng, self.prompt_scale)
        way = rng.random()
        if way < 0.03:
            options = {name: options[name] for name in ("seed", "max_tokens")}
            answer = self._through_command(prompt, options)
        elif way < 0.2:
            answer = answer_of(client.generate(prompt, **options))
        else:
            seed = options.pop("seed") if way < 0.3 else None  # the worker then picks one
            pieces = list(client.stream(prompt, **options))
            if seed is not None:
                options["seed"] = pieces[0].seed
            times = [piece.timing.first_token_ms for piece in pieces]
            self.counts["resumed"] += len(set(times)) > 1
            self.counts["fell back"] += bool(pieces[-1].usage.fallback)
            self.counts["remote"] += pieces[-1].usage.remote_tokens > 0
            answer = answer_of(pieces)
            num_tokens = sum(len(tokens) for tokens, _, _ in answer.values())
            assert pieces[-1].usage.completion_tokens == num_tokens
        assert answer == answer_of(self.alone.generate(prompt, **options)), (number, options)
        self.counts["requests"] += 1

    def _cancel(self, client, rng):
        """After some pieces, or by a deadline in the queue, the prefill or the transfer."""
        prompt, options = random_request(rng, self.prompt_scale)
        self.counts["cancel"] += 1
        if rng.random() < 0.3:
            with contextlib.closing(client.stream(prompt, **options)) as pieces:
                list(itertools.islice(pieces, rng.randint(1, 5)))
            return
        target, seconds = rng.choice(self.decodes).grpc, rng.uniform(0.002, 0.05)
        with (
            kvrelay.Client(target, timeout=seconds, retry_timeout=0) as hasty,
            contextlib.suppress(
                kvrelay.DeadlineExceededError,
                kvrelay.UnavailableError,
                kvrelay.ResourceExhaustedError,
            ),
        ):
            hasty.generate(prompt, **options)

    def _through_command(self, prompt, options):
        """The C++ client."""
        flags = ["--token-ids", ",".join(map(str, prompt)), "--seed", options["seed"]]
        flags += ["--max-tokens", options["max_tokens"]]
        (choice,) = command_json(targets(self.decodes), "generate", *flags)["choices"]
        return {0: (choice["token_ids"], choice["text"], [choice["finish_reason"]])}
