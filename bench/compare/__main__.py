"""Measures kvrelay and the machine's ceilings, beside llama.cpp, OpenVINO GenAI and vLLM."""

import argparse
import contextlib
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from .cases import CASES, DEFAULT_CASES, SHARED_GGUF
from .chart import chart
from .engines import Engine, Kvrelay, Peer
from .gguf_files import GgufFiles
from .llama_cpp import LlamaCpp
from .models import SHAPES, Model, random_model, real_model
from .python_peers import OpenVino, Vllm
from .quality import measure_quality
from .report import paragraph, quality_report, speed_report, write_block
from .samples import Samples
from .sliding_window import measure_windows
from .speed import measure
from .summary import summarize
from .system import BenchError, hardware, say

ROOT = Path(__file__).resolve().parents[2]
QUALITY_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUALITY_TEXT = Path("/usr/share/common-licenses/GPL-3")
PYTHON_PEERS: dict[str, type[OpenVino | Vllm]] = {"openvino": OpenVino, "vllm": Vllm}  # by flag


def named(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name or not value:
        raise argparse.ArgumentTypeError(f"{text} is not NAME=VALUE")
    return name, value


def absolute(text: str) -> Path:
    return Path(text).expanduser().resolve()


def interpreter(text: str) -> Path:
    """Keeps links: a virtual environment's python is a link to one that lacks its packages."""
    return Path(text).expanduser().absolute()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    for flag, value, explanation in [
        ("--peer", "BIN_FOLDER", "a build of llama.cpp or of a fork"),
        ("--peer-flags", "FLAGS", "more flags for that peer; KEY=VALUE for OpenVINO and vLLM"),
    ]:
        add(
            flag, type=named, action="append", default=[], metavar=f"NAME={value}", help=explanation
        )
    for flag, peer in PYTHON_PEERS.items():
        explanation = f"a virtual environment or interpreter that has {peer.name}"
        add(f"--{flag}", type=interpreter, metavar="PYTHON", help=explanation)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", help="a hub id or a folder")
    source.add_argument("--shape", choices=SHAPES, default="135m", help="random weights (135m)")
    add("--threads", type=positive, default=1, help="of every engine (1)")
    add("--write-docs", action="store_true", help="put the result into docs/performance.md")
    add("--page", type=absolute, default=ROOT / "docs/performance.md", help="or into this page")
    add(
        "--bin", type=absolute, default=ROOT / "build/bin", help="kvrelay's programs, already built"
    )
    add(
        "--cache-dir",
        type=absolute,
        required=True,
        help="for models and samples (~/.cache/kvrelay)",
    )

    add = parser.add_argument_group("speed").add_argument
    names = [case.name for case in CASES]
    add("--cases", nargs="+", choices=names, metavar="CASE", help=f"some of {', '.join(names)}")
    add("--rounds", type=positive, default=3, help="to take the median of (3)")
    add("--prepare", action="store_true", help="only write the model files that the peers need")
    add("--resume", action="store_true", help="keep the saved samples of unchanged programs")
    add("--report", action="store_true", help="only report the saved samples")

    add = parser.add_argument_group("quality").add_argument
    add("--quality", action="store_true", help=f"score the weight formats (of {QUALITY_MODEL})")
    add("--text", type=absolute, default=QUALITY_TEXT, help=f"to score ({QUALITY_TEXT})")
    add("--windows", type=positive, default=12, help="of 512 tokens each (12)")

    add = parser.add_argument_group("memory").add_argument
    add("--sliding-window", action="store_true", help="measure the KV that is held and shipped")

    arguments = parser.parse_args()
    peers = [name for name, _ in arguments.peer]
    peers += [peer.name for flag, peer in PYTHON_PEERS.items() if getattr(arguments, flag)]
    if len({Kvrelay.name, *peers}) <= len(peers):
        parser.error("each --peer needs a name of its own, other than kvrelay")
    if unknown := dict(arguments.peer_flags).keys() - peers:
        parser.error(f"--peer-flags names {', '.join(unknown)}; the peers are {peers}")
    if arguments.sliding_window and (peers or arguments.model or arguments.quality):
        parser.error("--sliding-window has its own models: leave out peers, --model and --quality")
    if arguments.quality:
        if len(peers) > len(arguments.peer):
            parser.error("--quality scores only llama.cpp's forks: leave out --openvino and --vllm")
        if arguments.prepare:
            parser.error("--prepare is for speed runs: leave out --quality")
        if any(word.startswith("--shape") for word in sys.argv):
            parser.error("--quality needs trained weights: use --model, not --shape")
        arguments.model = arguments.model or QUALITY_MODEL
    return arguments


def peer_flags(arguments: argparse.Namespace, name: str) -> list[str]:
    return shlex.split(dict(arguments.peer_flags).get(name, ""))


def open_llama_peers(arguments: argparse.Namespace, model: Model) -> list[LlamaCpp]:
    folders = {name: absolute(folder) for name, folder in arguments.peer}
    if not folders:
        return []
    files = GgufFiles(model, next(iter(folders.values())))
    return [
        LlamaCpp(name, folder, peer_flags(arguments, name), files, arguments.threads)
        for name, folder in folders.items()
    ]


def open_python_peers(
    arguments: argparse.Namespace, model: Model, stack: contextlib.ExitStack
) -> list[Peer]:
    peers: list[Peer] = []
    for flag, kind in PYTHON_PEERS.items():
        if path := getattr(arguments, flag):
            peer = kind(path, peer_flags(arguments, kind.name), model, arguments.threads)
            stack.callback(peer.close)
            peers.append(peer)
    return peers


def preamble(
    arguments: argparse.Namespace, model: Model, engines: Sequence[Engine], flags: list[str]
) -> str:
    """The command, less the paths of this machine, and what it ran on."""
    words = ["scripts/bench", *flags, "--threads", str(arguments.threads)]
    words += ["--model", model.title] if arguments.model else ["--shape", arguments.shape]
    for name, _ in arguments.peer:
        words += ["--peer", f"{name}=BIN_FOLDER"]
    for flag in PYTHON_PEERS:
        words += [f"--{flag}", "PYTHON"] if getattr(arguments, flag) else []
    for name, extra in arguments.peer_flags:
        words += ["--peer-flags", f"{name}={extra}"]
    builds = "\n".join(f"- {engine.name}: {engine.description}" for engine in engines)
    setting = paragraph(f"{model.title}, on {hardware()}.")
    return f"```sh\n{shlex.join(words)}\n```\n\n{setting}\n\n{builds}"


def compare_speed(
    arguments: argparse.Namespace, model: Model, ours: Kvrelay, peers: Sequence[Peer]
) -> None:
    engines: list[Engine] = [ours, *peers]
    cases = [c for c in CASES if c.name in arguments.cases] if arguments.cases else DEFAULT_CASES
    threads = "1 thread" if arguments.threads == 1 else f"{arguments.threads} threads"
    is_gguf = all(case.workload.weights == SHARED_GGUF for case in cases)
    name = f"{model.name}{'-gguf' * is_gguf}-{threads.replace(' ', '-')}"
    path = model.cache / f"{name}.json"
    samples = Samples(path, engines, resume=arguments.resume or arguments.report)
    if not arguments.report:
        for peer in peers:  # so that no file is written between two timings
            for case in cases:
                peer.prepare(case.workload.weights)
        if arguments.prepare:
            return
        say(f"saving samples to {path}; after an interruption, add --resume or --report")
        measure(samples, ours, peers, cases, arguments.rounds)
    summary = summarize(samples, [engine.name for engine in engines], cases)
    if summary is None:
        raise BenchError(
            f"{path} has no samples of these builds of these engines; leave out --report"
        )

    flags = ["--rounds", str(arguments.rounds)]
    flags += ["--cases", *arguments.cases] if arguments.cases else []
    text = f"{preamble(arguments, model, engines, flags)}\n\n{speed_report(summary)}"
    print(text)
    if arguments.write_docs:
        title = f"Tokens per second: {model.name.upper()}, {threads}"
        image = arguments.page.with_name(f"{arguments.page.stem}-{name}.svg")
        write_block(arguments.page, name, f"{text}\n\n![{title}]({image.name})")
        image.write_text(chart(summary, title))


def compare_quality(
    arguments: argparse.Namespace, model: Model, ours: Kvrelay, peers: Sequence[LlamaCpp]
) -> None:
    quality = measure_quality(
        arguments.bin, model, peers, arguments.text, arguments.windows, arguments.threads
    )
    flags = ["--quality", "--windows", str(arguments.windows)]
    flags += ["--text", arguments.text.name] if arguments.text != QUALITY_TEXT else []
    head = preamble(arguments, model, [ours, *peers], flags)
    text = f"{head}\n\n{quality_report(quality, arguments.text)}"
    print(text)
    if arguments.write_docs:
        write_block(arguments.page, f"{model.name}-quality", text)


def report_windows(arguments: argparse.Namespace, cache: Path) -> None:
    report = measure_windows(arguments.bin, ROOT / "models/tiny", cache, arguments.threads)
    text = f"```sh\nscripts/bench --sliding-window\n```\n\n{report}"
    print(text)
    if arguments.write_docs:
        write_block(arguments.page, "sliding-window", text)


def main() -> None:
    arguments = parse_arguments()
    cache = arguments.cache_dir / "bench"
    if arguments.sliding_window:
        report_windows(arguments, cache)
        return
    if arguments.model:
        model = real_model(arguments.model, arguments.bin, cache)
    else:
        model = random_model(arguments.shape, cache)
    peers = open_llama_peers(arguments, model)
    ours = Kvrelay(arguments.bin, model, arguments.threads, peers[0].files if peers else None)
    if arguments.quality:
        compare_quality(arguments, model, ours, peers)
    else:
        with contextlib.ExitStack() as stack:
            python_peers = open_python_peers(arguments, model, stack)
            compare_speed(arguments, model, ours, [*peers, *python_peers])


if __name__ == "__main__":
    try:
        main()
    except (BenchError, OSError) as error:
        sys.exit(f"bench: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
