"""How a command line may be written, and the help that it gets while it is typed or mistyped."""

import re

import pytest

from harness.paths import BIN, TINY
from harness.processes import Process, output_of, run

KVRELAY = BIN / "kvrelay"


def flags_of(*command):
    return set(re.findall(r"^  (--[a-z-]+)", output_of(*command, "--help"), re.M))


def test_up_takes_every_flag_of_a_worker_but_those_that_it_gives_itself():
    of_workers = flags_of(BIN / "kvrelay-decode") | flags_of(BIN / "kvrelay-prefill")
    assert of_workers - flags_of(KVRELAY, "up") == {"--check", "--prefill", "--version"}


@pytest.mark.parametrize("name", ["up", "serve"])
def test_a_model_and_a_prompt_need_no_flag(alone, name):
    with Process(KVRELAY, name, TINY, "--listen", "127.0.0.1:0", "--state-dir", "off") as up:
        target = re.search(r"grpc=(\S+)", up.await_output("\n"))[1]
        flags = ("--target", target, "--temperature", 0, "--max-tokens", 5)
        text = output_of(KVRELAY, "generate", "Once upon", *flags)
    assert text.strip() == alone.generate("Once upon", temperature=0, max_tokens=5).text.strip()


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("kvrelay up m --kv-memroy 1GiB", "--kv-memory"),
        ("kvrelay up m --tensor-parallel-size=2", "--tensor-parallel"),
        ("kvrelay generate hi --max_tokens 5", "--max-tokens"),
        ("kvrelay generate hi --temper 0", "--temperature"),
        ("kvrelay genrate hi", "generate"),
        ("kvrelay session lsit", "list"),
        ("kvrelay-decode --modle m", "--model"),
        ("kvrelay up m --frobnicate", None),
        ("kvrelay up m --max 3", None),
        ("kvrelay up m --port 3", None),
    ],
)
def test_a_mistyped_name_gets_the_one_that_was_meant(line, meant):
    program, *words = line.split()
    result = run(BIN / program, *words)
    assert result.returncode == 2
    assert re.findall(r"Did you mean (\S+),", result.stderr) == ([meant] if meant else [])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("kvrelay se", {"serve", "session"}),
        ("kvrelay session fo", {"fork"}),
        ("kvrelay serve  m --kv-m", {"--kv-memory"}),
        ("kvrelay up m --transport ", {"auto", "grpc", "nccl"}),
        ("kvrelay up m --state-dir ", {"off"}),
        ("kvrelay up m --kv-dtype=f", {"f16", "f32", "fp8"}),
        ("kvrelay generate 'é é é é' --tem", {"--temperature", "--template-variables"}),
        ("kvrelay generate --prompt-file ", set()),
    ],
)
def test_the_shell_gets_the_words_that_could_follow(line, words):
    env = {"COMP_LINE": f"{line} --json", "COMP_POINT": len(line)}
    assert set(output_of(KVRELAY, "--complete", "kvrelay", "", "", env=env).split()) == words
