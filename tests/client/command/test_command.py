"""The kvrelay command against a fake worker: what it sends, and what it prints."""

import os
import re

import pytest
from fake_worker import FakeWorker
from google.protobuf import text_format

from harness.addresses import new_address
from harness.paths import BIN, ROOT
from harness.processes import Process, run
from kvrelay._proto import message_class

HI = ("generate", "--prompt", "hi")


@pytest.fixture
def worker():
    with FakeWorker().running() as worker:
        yield worker


@pytest.fixture
def cli(worker, tmp_path):
    """Runs `kvrelay`, which finds the fake worker through its environment."""
    env = {"KVRELAY_TARGET": worker.grpc, "HF_HUB_OFFLINE": 1, "HF_HUB_CACHE": tmp_path}
    return lambda *words, stdin="": run(BIN / "kvrelay", *words, stdin=stdin, env=env, cwd=tmp_path)


def request(fields):
    """The GenerateRequest with these fields, which are in protobuf's text format."""
    return text_format.Merge(fields, message_class("GenerateRequest")(sampling={}, stopping={}))


def assert_refused(result, cause):
    assert result.returncode in (1, 2)
    assert result.stdout == ""
    assert cause in result.stderr


def test_generate_prints_the_text_and_leaves_absent_fields_unset(cli, worker):
    result = cli(*HI)
    assert (result.returncode, result.stdout) == (0, "hello 0\n")
    assert worker.last_request == request("text: 'hi'")


def test_text_appears_before_the_answer_ends(worker):
    flags = ["--target", worker.grpc, "--prompt", "hang"]
    with Process(BIN / "kvrelay", "generate", *flags) as process:
        assert process.await_output("hel") == "hel"
        assert process.returncode is None


def test_every_flag_reaches_its_field(cli, worker):
    flags = """
        --token-ids 5,6 --temperature 0 --top-p 0.5 --top-k -1 --min-p 0.25
        --repetition-penalty 1.5 --presence-penalty -2 --frequency-penalty 2
        --logit-bias 3=-100 --logit-bias 4=1.5 --seed 18446744073709551615
        --max-tokens 010 --min-tokens 2 --stop [a,b] --stop -- --stop-token-ids 7,8
        --stop-token-sequence 1,2 --stop-token-sequence 3 --ignore-eos -n 2 --logprobs 0
        --keep-special-tokens --request-id mine"""
    result = cli("generate", *flags.split())
    assert result.returncode == 0
    assert worker.last_request == request("""
        token_ids { ids: [5, 6] }
        sampling {
          temperature: 0 top_p: 0.5 top_k: -1 min_p: 0.25 repetition_penalty: 1.5
          presence_penalty: -2 frequency_penalty: 2 seed: 18446744073709551615
          logit_bias { key: 3 value: -100 } logit_bias { key: 4 value: 1.5 }
        }
        stopping {
          max_tokens: 10 min_tokens: 2 stop: ['[a,b]', '--'] stop_token_ids: [7, 8] ignore_eos: true
          stop_token_sequences { ids: [1, 2] } stop_token_sequences { ids: 3 }
        }
        n: 2 logprobs: 0 keep_special_tokens: true request_id: 'mine'""")
    assert "104   -0.1000\n" in result.stdout


def test_an_empty_prompt_is_left_to_the_worker(cli, worker):
    cli("generate", "--prompt", "")
    assert worker.last_request == request("text: ''")


def test_a_system_message_implies_the_chat_template(cli, worker):
    cli(*HI, "--system", "be brief")
    assert worker.last_request == request("""
        chat { messages { role: 'system' content: 'be brief' }
               messages { role: 'user' content: 'hi' } }""")


def test_choices_are_printed_one_below_the_other(cli):
    assert cli(*HI, "-n", 3).stdout == "[0] hello 0\n[1] hello 1\n[2] hello 2\n"


def test_json_has_every_field_and_plain_numbers(cli):
    assert cli(*HI, "--json").stdout == (
        '{"request_id":"r1","choices":[{"index":0,"text":"hello 0",'
        '"token_ids":[104,101,108,108,111,32,48],"logprobs":[],"finish_reason":"stop",'
        '"reasoning":"","tool_calls":[]}],'
        '"usage":{"prompt_tokens":40,"cached_tokens":0,"remote_tokens":39,'
        '"completion_tokens":0,"kv_bytes_received":5368709120,"shared_pages":0,'
        '"fallback":"peer lost","kv_bytes_uploaded":0,"accepted_draft_tokens":0},'
        '"timing":{"queue_ms":0.0,"prefill_ms":12.5,'
        '"transfer_ms":0.0,"first_token_ms":0.0,"total_ms":0.0,"decode_tokens_per_s":0.0},'
        '"seed":18446744073709551615}\n'
    )
    last_row = '{"token_id":49,"logprob":-0.1},"top":[]}],"finish_reason":"length"'
    assert last_row in cli(*HI, "--json", "-n", 2, "--logprobs", 0).stdout


def test_stats_go_to_standard_error(cli):
    result = cli(*HI, "--stats")
    assert result.stdout == "hello 0\n"
    for expected in ["prefill 12.5 ms", "0 cached, 39 remote", "5.0 GiB", "peer lost"]:
        assert expected in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_prompt_file_may_start_with_a_byte_order_mark(cli, worker, tmp_path, encoding):
    (tmp_path / "prompt").write_bytes("\ufeffé😀\n".encode(encoding))
    assert cli("generate", "--prompt-file", tmp_path / "prompt").returncode == 0
    assert worker.last_request.text == "é😀\n"


def test_a_prompt_may_come_from_standard_input(cli, worker):
    cli("generate", "--prompt-file", "-", stdin="piped")
    assert worker.last_request.text == "piped"


def test_other_encodings_are_refused(cli):
    for text, cause in [
        (b"caf\xe9", "not valid UTF-8 at byte 3"),
        (b"h\0i\0", "UTF-16"),
        (b"\xff\xfe\x3d\xd8", "not valid UTF-16"),
    ]:
        assert_refused(cli("generate", "--prompt-file", "-", stdin=text), cause)
    assert_refused(cli("generate", "--prompt", os.fsdecode(b"caf\xe9")), "not valid UTF-8")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "generate"),
        ("generat", "generat"),
        ("generate", "--prompt"),
        ("generate --prompt a --token-ids 1", "excludes"),
        ("generate --chat --token-ids 1", "takes text"),
        ("generate --prompt-file missing", "missing"),
        ("generate --prompt a --seed -1", "--seed"),
        ("generate --prompt a --max-tokens 4294967297", "--max-tokens"),
        ("generate --prompt a --temperature nan", "--temperature"),
        ("generate --prompt hang --json --timeout 0.1", "timeout"),
        ("detokenize 1,x", '"x" is not a token id'),
        ("generate --prompt a --resend", "--session"),
        ("generate --prompt a --window 4", "SINK,RECENT"),
        ("generate --prompt a --on =", "--inject or --tool"),
        ("session", "fork"),
        ("session export a file --dtype f8", "--dtype"),
        ("pull org/absent", "HF_HUB_OFFLINE"),
    ],
)
def test_a_mistake_is_named_on_standard_error(cli, words, cause):
    assert_refused(cli(*words.split()), cause)


@pytest.mark.parametrize("words", [("info",), HI])
def test_a_target_that_refuses_connections_is_named(cli, words):
    address = new_address()
    assert_refused(cli(*words, "--target", address), address)


def test_a_stream_that_breaks_off_fails(cli):
    result = cli("generate", "--prompt", "fail")
    assert (result.returncode, result.stdout) == (1, "hel\n")
    assert "kvrelay: no room\n" in result.stderr


def test_chat_resends_the_conversation_since_it_was_cleared(cli, worker):
    result = cli("chat", "--system", "s", stdin="gone\n/clear\none\r\n\ntwo")
    assert (result.returncode, result.stdout) == (0, "hello 0\n" * 3)
    assert worker.last_request == request("""
        chat { messages { role: 'system' content: 's' }
               messages { role: 'user' content: 'one' }
               messages { role: 'assistant' content: 'hello 0' }
               messages { role: 'user' content: 'two' } }""")


def test_tokenize_takes_its_text_in_three_ways(cli, worker):
    assert cli("tokenize", "up").stdout == "117 112\n"
    assert cli("tokenize", "--prompt", "ab", "--json").stdout == '{"token_ids":[97,98]}\n'
    assert not worker.last_request.HasField("add_special_tokens")
    assert cli("tokenize", "--prompt-file", "-", "--no-special-tokens", stdin="c").stdout == "99\n"
    assert worker.last_request.HasField("add_special_tokens")


def test_detokenize_takes_ids_apart_or_as_a_list(cli):
    assert cli("detokenize", "97", "98,99", "100").stdout == "abcd\n"
    assert cli("detokenize", "[97, 34]", "--json").stdout == '{"text":"a\\""}\n'


def test_info_shows_the_model_and_the_cache(cli):
    text, as_json = cli("info").stdout, cli("info", "--json").stdout
    assert "org/fake" in text
    assert "77 free" in text
    for expected in ['{"model":{"model":"org/fake"', '"kv_dtype":"bf16"', '"free_pages":77']:
        assert expected in as_json


def test_pull_prints_the_folder(cli, tmp_path):
    assert cli("pull", tmp_path).stdout == f"{tmp_path}\n"
    assert cli("pull", "--model", tmp_path, "--json").stdout == f'{{"path":"{tmp_path}"}}\n'


def test_the_version_is_that_of_the_project(cli):
    version = re.search(r"project\(kvrelay\s+VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())
    pattern = rf"kvrelay {re.escape(version[1])} \(commit [^;]+; back ends: cpu[a-z ]*\)\n"
    assert re.fullmatch(pattern, cli("--version").stdout)
