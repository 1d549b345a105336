"""The kvrelay command's sessions, chats and inline functions, against real workers."""

import contextlib
import json

import pytest

from harness.paths import BIN
from harness.processes import Process, output_of, run
from harness.workers import started

SENTENCE = "A KV cache holds the keys and values"
GREEDY_FLAGS = ("--temperature", 0, "--max-tokens", 12, "--ignore-eos")


class Cli:
    """Runs `kvrelay`, which finds its worker through the environment."""

    def __init__(self, target):
        self.env = {"KVRELAY_TARGET": target}

    def text(self, *words, stdin=""):
        return output_of(BIN / "kvrelay", *words, stdin=stdin, env=self.env)

    def session(self, *words):
        return json.loads(self.text("session", *words, "--json"))

    def contents(self, name):
        return self.session("info", name, "--contents")["contents"]

    def num_sessions(self):
        return self.session("list")["totals"]["sessions"]

    def greedy_tokens(self, *flags):
        reply = json.loads(self.text("generate", "--json", *GREEDY_FLAGS, *flags))
        return reply["choices"][0]["token_ids"]

    def error(self, *words):
        """The standard error of a command that must fail."""
        result = run(BIN / "kvrelay", *words, env=self.env)
        assert result.returncode in (1, 2), words
        return result.stderr


@pytest.fixture(scope="module")
def target():
    with started("up", "--kv-memory", "8MiB") as pair:
        yield pair.grpc


@pytest.fixture
def cli(client, target):
    """Asking for `client` has the test's sessions deleted after it."""
    return Cli(target)


@pytest.mark.sanitized
def test_forks_files_and_embeddings_all_continue_as_the_prompt_would(cli, tmp_path):
    expected = cli.greedy_tokens("--prompt", SENTENCE)
    assert len(expected) == 12
    # The names "chat" and "list" are also those of subcommands.
    first = cli.session("append", "chat", SENTENCE)
    assert cli.session("fork", first["id"], "list")["shared_pages"] == first["pages"]
    cli.session("export", "chat", "list", tmp_path / "both", "--page-size", 3)
    assert len(cli.session("import", "a", "b", tmp_path / "both")["sessions"]) == 2
    cli.text("prefill", "--prompt", SENTENCE, "--format", "dense", tmp_path / "dense")
    cli.session("append", "replaced", "Something else")
    assert "--replace" in cli.error("session", "import", "replaced", tmp_path / "dense")
    cli.session("import", "replaced", tmp_path / "dense", "--replace")
    for name in ["chat", "list", "b", "replaced"]:
        assert cli.greedy_tokens("--session", name) == expected, name
    assert cli.greedy_tokens("--session", "chat", "--resend", "--prompt", SENTENCE) == expected

    embeddings = tmp_path / "embeddings"
    embeddings.write_text(cli.text("embed", "A KV cache holds"))
    rest = " the keys and values"
    assert cli.greedy_tokens("--embeddings", embeddings, "--prompt", rest) == expected


@pytest.mark.parametrize(
    ("edit", "arguments", "kept", "next_position"),
    [
        ("pop", "5", [10, 11, 12], 3),
        ("truncate", "2", [10, 11], 2),
        ("remove", "1 6", [10, 16, 17], 8),
        ("gather", "3,5 7 --offset 1 --positions compact", [10, 13, 15, 17], 4),
        ("window", "--sink 1 --recent 2 --frame-tokens 2", [10, 11, 14, 15, 16, 17], 8),
        ("clear", "", [], 0),
    ],
)
def test_each_edit_keeps_the_tokens_that_it_names(cli, edit, arguments, kept, next_position):
    cli.session("append", "all", "--token-ids", "10,11,12,13,14,15,16,17")
    cli.session("fork", "all", "x")
    assert cli.session(edit, "x", *arguments.split())["next_position"] == next_position
    assert cli.contents("x")["token_ids"] == kept
    cli.session("delete", "x")


def test_a_fork_takes_a_length_and_a_time_to_live(cli):
    cli.session("append", "all", "--token-ids", "10,11,12,13,14,15,16,17")
    fork = cli.session("fork", "all", "short", "--length", 3, "--ttl", 500)
    assert (fork["tokens"], fork["ttl_seconds"]) == (3, 500)
    assert cli.session("ttl", "short", 0)["ttl_seconds"] == 0


def test_mistakes_create_and_delete_nothing(cli, tmp_path):
    cli.session("create", "kept")
    junk = tmp_path / "junk"
    junk.write_text("{}")
    for *words, cause in [
        ("session", "pop", "typo", 1, 'no session named "typo"'),
        ("session", "delete", "kept", "typo", 'no session named "typo"'),
        ("session", "delete", "", "cannot be empty"),
        ("generate", "--session", "a" * 32, "--prompt", "a", "no session"),
        ("generate", "--session", "new", 'no session named "new"'),
        ("generate", "--session", "new", "--token-ids", 99999, "99999"),
        ("generate", "--session", "kept", "--token-ids", 99999, "99999"),
        ("generate", "--embeddings", junk, "embeddings.values"),
        ("session", "append", "new", "--token-ids", 99999, "99999"),
        ("session", "import", "new", junk, "junk"),
        ("session", "export", "kept", "and then the file"),
    ]:
        assert cause in cli.error(*words)
    assert cli.num_sessions() == 1
    assert cli.session("info", "kept")["tokens"] == 0


@pytest.mark.sanitized
def test_commands_that_race_to_create_a_name_share_one_session(cli):
    append = [BIN / "kvrelay", "session", "append", "one", "--token-ids", 7]
    with contextlib.ExitStack() as stack:
        racers = [stack.enter_context(Process(*append, env=cli.env)) for _ in range(6)]
        assert [(racer.wait(), racer.stderr) for racer in racers] == [(0, "")] * 6
    assert cli.session("info", "one")["tokens"] == 6


def test_a_chat_in_a_session_is_the_same_chat_with_one_system_message(cli):
    chat = ("chat", "--system", "Be brief.", *GREEDY_FLAGS)
    in_session = (*chat, "--session", "s")
    cli.text(*in_session, stdin="Hello\n")
    answers = cli.text(*in_session, stdin="/clear\nWhat is prefill?\n")
    answers += cli.text(*in_session, stdin="What is decode?\n")
    assert answers == cli.text(*chat, stdin="What is prefill?\nWhat is decode?\n")

    cli.session("append", "s", "--system", "Be brief.", "--user", "u", "--assistant", "a")
    other_system = ("generate", "--session", "s", "--system", "Ramble.", "--prompt", "a")
    assert "another system message" in cli.error(*other_system)
    roles = [message["role"] for message in cli.contents("s")["messages"]]
    assert roles == ["system", *["user", "assistant"] * 3]


def test_a_window_bounds_a_chat_and_leaves_no_session_of_its_own(cli):
    chat = ("chat", "--window", "1,2,4", *GREEDY_FLAGS)
    questions = "What is prefill?\nWhat is decode?\n"
    answers = cli.text(*chat, stdin=questions)
    assert cli.num_sessions() == 0
    assert cli.text(*chat, "--session", "s", stdin=questions) == answers
    assert cli.session("info", "s")["tokens"] <= 12


@pytest.mark.sanitized
def test_an_inline_function_prints_only_the_text_that_is_kept(cli):
    generate = ("generate", "--prompt", "A KV cache holds", *GREEDY_FLAGS)
    assert cli.text(*generate).startswith(" the keys and values of")

    # The injection contains the marker, after a special token that the text leaves out.
    inject = (*generate, "--on", "key", "--inject", "<|im_start|>[key]")
    printed = cli.text(*inject)
    assert printed.startswith(" the key[key]")
    assert "[key[" not in printed
    assert json.loads(cli.text(*inject, "--json"))["choices"][0]["text"] + "\n" == printed

    tool = (*generate, "--from", "the ", "--on", " values", "--tool")
    assert cli.text(*tool, "tr a-z A-Z; echo").startswith(" the keys and valuesKEYS AND")
    assert "--tool: it exited with status 3" in cli.error(*tool, "exit 3", "--session", "s")
    assert cli.num_sessions() == 0
