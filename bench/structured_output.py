"""Measures what a JSON schema costs a decode worker: in speed, and in other requests' delay.

Start a worker first, and give its HTTP address.
"""

import argparse
import itertools
import json
import statistics
import threading
import time
import uuid
from typing import Any
from urllib.request import Request, urlopen

Json = dict[str, Any]

QUESTION = "List many made-up people as JSON, each with a name, an age, a job and a short story."
NUM_TOKENS = 128


def schema_of_people(last_key: str = "story") -> Json:
    """A schema whose answers are always longer than NUM_TOKENS."""
    text = {"type": "string"}
    properties = {"name": text, "age": {"type": "integer"}, "job": text, last_key: text}
    person = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "array", "items": person, "minItems": 16}


def arrival_times(url: str, **fields: Any) -> list[float]:
    """Streams a chat, and returns the time at which each token came."""
    messages = [{"role": "user", "content": QUESTION}]
    body = {"messages": messages, "max_tokens": NUM_TOKENS, "stream": True, "temperature": 0.7}
    request = Request(f"{url}/v1/chat/completions", json.dumps(body | fields).encode())
    request.add_header("Content-Type", "application/json")
    with urlopen(request) as reply:
        return [time.perf_counter() for line in reply if line.startswith(b"data: {")]


def decode_rate(url: str, batch: int, **fields: Any) -> float:
    times = arrival_times(url, n=batch, **fields)
    assert len(times) == batch * NUM_TOKENS
    return (len(times) - batch) / (times[-1] - times[batch - 1])


def compare_speed(url: str, batch: int, num_rounds: int) -> None:
    kinds: list[Json] = [{"ignore_eos": True}, {"guided_json": schema_of_people()}]
    ratios = []
    for seed in range(num_rounds):
        # The two take turns at going first, so that a drift of the machine's speed cancels.
        order = (0, 1) if seed % 2 else (1, 0)
        rates = {kind: decode_rate(url, batch, seed=seed, **kinds[kind]) for kind in order}
        ratios.append(rates[1] / rates[0])
    median, low, high = statistics.median(ratios), min(ratios), max(ratios)
    print(f"batch {batch}: {median:.3f} of the speed without a schema ({low:.2f} to {high:.2f})")


def token_gaps_ms(url: str, num_rounds: int) -> str:
    streams = [arrival_times(url, ignore_eos=True) for _ in range(num_rounds)]
    gaps = [1000 * (b - a) for times in streams for a, b in itertools.pairwise(times)]
    return f"median {statistics.median(gaps):.1f} ms, longest {max(gaps):.1f} ms"


def compare_gaps(url: str, num_rounds: int) -> None:
    print("gaps between tokens, alone:", token_gaps_ms(url, num_rounds))
    done = threading.Event()
    compiled = []

    def compile_new_schemas() -> None:
        while not done.is_set():
            schema = schema_of_people(last_key=uuid.uuid4().hex)
            # A short prompt, so that computing it does not delay the stream either.
            body = {"prompt": [1], "max_tokens": 1, "guided_json": schema}
            headers = {"Content-Type": "application/json"}
            urlopen(Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)).close()
            compiled.append(schema)

    compiler = threading.Thread(target=compile_new_schemas)
    compiler.start()
    try:
        gaps = token_gaps_ms(url, num_rounds)
    finally:
        done.set()
        compiler.join()
    print(f"gaps between tokens, while {len(compiled)} schemas compiled:", gaps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8100")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    for batch in (1, 16):
        compare_speed(options.url, batch, options.rounds)
    compare_gaps(options.url, options.rounds)


if __name__ == "__main__":
    main()
