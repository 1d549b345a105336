"""Compares a decode worker that speculates with one that does not, at batch 1.

Run it from the root of the repository, after scripts/build. Flags that it does not know go to
both workers.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.request import urlopen

PROGRAMS = Path(__file__).resolve().parent.parent / "build" / "bin"

PASSAGE = (
    "The harbour office opens at six, when the first boats come in. A clerk weighs each crate, "
    "writes its number in the ledger and hands the skipper a blue ticket. Buyers from the inland "
    "towns arrive an hour later, and the auction is usually over before nine. Whatever is left "
    "goes to the smokehouse behind the chapel, which pays half price but never refuses a load. "
    "In winter the road over the pass is often closed, so the office keeps a week of salt and ice "
    "in the old customs shed. Nobody remembers who built the shed, and the council has twice "
    "failed to agree on repairing its roof."
)
CODE = """def summarise(orders):
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        amount = order.quantity * order.unit_price
        totals[order.customer] = totals.get(order.customer, 0) + amount
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    return [f"{customer}: {amount:.2f}" for customer, amount in ranked]
"""


# Left unset, these would come from each model's generation_config.json.
PLAIN_SAMPLING = {"top-p": 1, "top-k": 0, "min-p": 0, "repetition-penalty": 1}


@dataclass(frozen=True)
class Task:
    name: str
    prompt: str
    temperature: float = 0
    max_tokens: int = 110


# Plain completions, so that base models can do them too.
TASKS = (
    Task("copy a passage", f"Original:\n{PASSAGE}\n\nExact copy:\nThe harbour"),
    Task(
        "copy code, renamed",
        f"{CODE}\n# The same, with `totals` renamed to `sums`\n"
        "def summarise(orders):\n    sums = {}\n",
        max_tokens=95,
    ),
    Task("explain, greedy", "Why is the sky blue? The answer begins with"),
    Task("summarise, at 0.7", f"{PASSAGE}\n\nIn short,", temperature=0.7),
    Task("story, at 1.0", "Once upon a time, in a village by the sea,", temperature=1),
)


@dataclass(frozen=True)
class Worker:
    grpc: str
    http: str

    def generate(self, task: Task, seed: int) -> tuple[list[int], float]:
        """Returns the tokens, and how many came in a second after the first."""
        command = [str(PROGRAMS / "kvrelay"), "generate", "--json", "--ignore-eos"]
        flags = {
            "target": self.grpc,
            "prompt": task.prompt,
            "temperature": task.temperature,
            **PLAIN_SAMPLING,
            "max-tokens": task.max_tokens,
            "seed": seed,
        }
        words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
        answer = json.loads(subprocess.check_output([*command, *words]))
        return answer["choices"][0]["token_ids"], answer["timing"]["decode_tokens_per_s"]

    def count(self, name: str) -> float:
        with urlopen(f"http://{self.http}/metrics") as reply:
            return float(
                re.findall(rf"^kvrelay_{name}_total (\S+)", reply.read().decode(), re.M)[0]
            )


@contextmanager
def start(flags: list[str]) -> Iterator[Worker]:
    command = [str(PROGRAMS / "kvrelay-decode"), "--listen", "127.0.0.1:0", "--log-level", "error"]
    command += ["--state-dir", "off"]
    with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, text=True) as process:
        try:
            ready = re.search(r"grpc=(\S+) http=(\S+)", next(process.stdout or iter([]), ""))
            if not ready:
                sys.exit("a worker did not start")
            yield Worker(*ready.groups())
        finally:
            process.terminate()


def compare(task: Task, plain: Worker, drafting: Worker, num_rounds: int) -> str:
    """Returns a row of the table. The two take turns at going first."""
    counters = ("draft_tokens", "accepted_draft_tokens")
    before = [drafting.count(name) for name in counters]
    rates: dict[Worker, list[float]] = {plain: [], drafting: []}
    for seed in range(num_rounds):
        answers = []
        for worker in (plain, drafting) if seed % 2 else (drafting, plain):
            tokens, rate = worker.generate(task, seed)
            answers.append(tokens)
            rates[worker].append(rate)
        if answers[0] != answers[1]:
            print(f"{task.name}: the tokens differ with seed {seed}", file=sys.stderr)
    drafted, accepted = (
        (drafting.count(name) - old) / num_rounds
        for name, old in zip(counters, before, strict=True)
    )
    ratios = [ours / base for base, ours in zip(rates[plain], rates[drafting], strict=True)]
    cells = [
        task.name,
        *(f"{statistics.median(each):.1f}" for each in rates.values()),
        f"{statistics.median(ratios):.2f}",
        f"{accepted:.0f} of {drafted:.0f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--draft-model", help="for the worker that speculates")
    parser.add_argument("--rounds", type=int, default=7, help="runs to take the median of")
    options, flags = parser.parse_known_args()
    draft_flags = ["--draft-model", options.draft_model] if options.draft_model else []
    with ExitStack() as stack:
        plain = stack.enter_context(start([*flags, "--draft-tokens", "0"]))
        drafting = stack.enter_context(start([*flags, *draft_flags]))
        print("| Task | Tokens/s without | With | Ratio | Drafts accepted |\n|---|---|---|---|---|")
        for task in TASKS:
            print(compare(task, plain, drafting, options.rounds), flush=True)


if __name__ == "__main__":
    main()
