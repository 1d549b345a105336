"""`kvrelay chat` with a real worker, at a terminal and with piped input."""

import fcntl
import os
import pty
import select
import subprocess
import termios
from contextlib import closing

import pytest

from harness.calls import command, occupy
from harness.paths import BIN
from harness.processes import eventually
from harness.proxies import ByteProxy

UP, LEFT, CTRL_A, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\x01", "\x03", "\x04"
SHORT = ("--max-tokens", 3, "--ignore-eos")
LONG = ("--max-tokens", 300, "--ignore-eos")


class Terminal:
    """A chat whose controlling terminal is a pseudo-terminal."""

    def __init__(self, target, *flags):
        self._fd, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 80))
        self.process = subprocess.Popen(
            [BIN / "kvrelay", "chat", "--target", target, *map(str, flags)],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            env={**os.environ, "TERM": "xterm", "LC_ALL": "C"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        self._theirs = theirs
        self._unread = b""

    def __enter__(self):
        self.await_prompt()
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        os.close(self._fd)
        os.close(self._theirs)

    def type(self, keys):
        os.write(self._fd, keys.encode())

    def read_until(self, text):
        def has_come():
            while select.select([self._fd], [], [], 0)[0] and text.encode() not in self._unread:
                self._unread += os.read(self._fd, 1 << 16)
            return text.encode() in self._unread

        eventually(has_come, 20, 0.002)
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode(errors="replace")

    def await_prompt(self):
        """Returns what was shown before it."""
        shown = self.read_until("\x1b[?2004h")
        self.read_until("> ")
        eventually(lambda: not self.echoes())
        return shown

    def enter(self, keys):
        self.type(keys + "\r")
        return self.await_prompt()

    def echoes(self):
        return bool(termios.tcgetattr(self._theirs)[3] & termios.ECHO)


def contents(client, name, role):
    messages = client.find_session(name).contents().messages
    return [message["content"] for message in messages if message["role"] == role]


def test_lines_are_edited_recalled_and_pasted(client, target):
    with Terminal(target, "--session", "typed", *SHORT) as chat:
        chat.enter(f"né{LEFT}aïv{CTRL_A}a ")
        chat.enter(f"{UP} too")
        chat.enter("see \x1b[200~/exit\r\tb\r\n\r\n\x1b[201~and?")
        chat.type(f"never sent{CTRL_C}")
        chat.await_prompt()
        assert "/fork NAME" in chat.enter("/help ")
        assert "try /retry" in chat.enter("/retyr")
        chat.type(CTRL_D)
        assert chat.process.wait(20) == 0
        assert chat.echoes()
    assert contents(client, "typed", "user") == ["a naïvé", "a naïvé too", "see /exit\n\tb\n\nand?"]


def test_ctrl_c_stops_the_answer_and_not_the_chat(fleet):
    worker = fleet.decode()
    endless = ("--max-tokens", 10**6, "--ignore-eos", "--window", "1,2")
    with Terminal(worker.grpc, "--session", "stopped", *endless) as chat:
        for line in ("Tell me a story.", "/retry"):
            chat.type(f"{line}\r")
            eventually(lambda: worker.metric("requests", state="running") == 1)
            chat.type(CTRL_C)
            assert "stopped, and left out" in chat.await_prompt()
            worker.await_no_requests()
        chat.type("/exit\r")
        assert chat.process.wait(20) == 0
    assert worker.metric("requests_ended_total", outcome="cancelled") == 2
    assert fleet.client(worker).find_session("stopped").info().tokens == 0


@pytest.mark.parametrize("flags", [(), ("--json",), ("--on", "=", "--inject", "1")])
def test_ctrl_c_stops_an_answer_that_has_no_token_yet(fleet, flags):
    prefill = fleet.prefill()
    worker = fleet.decode("--stall-timeout", 600, prefill=[prefill])
    with Terminal(worker.grpc, *SHORT, *flags) as chat, prefill.frozen():
        chat.type("Tell me a story.\r")
        eventually(lambda: worker.metric("requests") == 1)
        chat.type(CTRL_C)
        assert "stopped, and left out" in chat.await_prompt()
        worker.await_no_requests()
    assert worker.metric("generated_tokens_total") == 0


@pytest.mark.parametrize("flags", [(), ("--session", "kept")])
def test_a_retry_replaces_the_last_answer_and_a_fork_keeps_what_came_before(client, target, flags):
    script = "One?\n/fork early\nTwo?\n/fork first\n/retry\n/retry\n/fork again\n"
    result = command(target, "chat", "--temperature", 0, "--max-tokens", 40, *flags, stdin=script)
    assert result.returncode == 0, result.stderr
    _, *answers = result.stdout.splitlines()
    assert answers == [answers[0]] * 3
    assert contents(client, "early", "user") == ["One?"]
    assert client.find_session("again").contents() == client.find_session("first").contents()
    assert contents(client, "again", "assistant")[1:] == [answers[0]]


def test_a_block_that_is_pasted_during_an_answer_is_one_message(fleet):
    worker = fleet.decode()
    with Terminal(worker.grpc, "--session", "early", *SHORT) as chat:
        with worker.frozen():
            chat.type("One?\r")
            eventually(chat.echoes)
            chat.type("\x1b[200~a\rb\x1b[201~\r/exit\r")
        assert "\x1b[?2004l" not in chat.read_until("\x1b[?2004h")
        assert chat.process.wait(20) == 0
    assert contents(fleet.client(worker), "early", "user") == ["One?", "a\nb"]


def test_a_retry_that_is_stopped_puts_the_old_answer_back(fleet):
    worker = fleet.decode("--max-batch", 1)
    client = fleet.client(worker)
    with Terminal(worker.grpc, "--session", "kept", "--max-tokens", 30) as chat:
        chat.enter("One?")
        session = client.find_session("kept")
        expected = session.contents()
        for _ in range(2):
            with closing(occupy(client, priority=-1)):
                chat.type("/retry\r")
                eventually(lambda: worker.metric("requests") == 2)
                chat.type(CTRL_C)
                eventually(lambda: worker.metric("requests_ended_total", outcome="cancelled") % 2)
            assert "stopped, and left out" in chat.await_prompt()
            assert session.contents() == expected


def test_a_stop_that_comes_too_late_says_that_the_session_has_the_answer(fleet):
    worker = fleet.decode()
    with ByteProxy(worker) as proxy, Terminal(proxy.grpc, "--session", "late", *LONG) as chat:
        proxy.plan("hold", after_bytes=2000)
        chat.type("One?\r")
        eventually(lambda: contents(fleet.client(worker), "late", "assistant"))
        chat.type(CTRL_C)
        chat.read_until("^C")
        chat.read_until("\n")  # It has given up on the answer.
        proxy.release()
        assert "the session has changed" in chat.await_prompt()
        assert "nothing has been asked" in chat.enter("/retry")
    assert contents(fleet.client(worker), "late", "user") == ["One?"]


def test_a_retry_leaves_alone_what_somebody_else_has_added(client, target):
    with Terminal(target, "--session", "shared", *SHORT) as chat:
        chat.enter("One?")
        session = client.find_session("shared")
        session.add_turn("Two?", "An answer of somebody else")
        expected = session.contents()
        assert "has changed since" in chat.enter("/retry")
    assert session.contents() == expected


def test_an_answer_that_may_have_moved_a_window_is_not_taken_back(client, target):
    result = command(target, "chat", "--window", "1,2", *SHORT, stdin="One?\n/retry")
    assert result.returncode == 1
    assert "cannot be taken back" in result.stderr


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("/retry", "nothing has been asked"),
        ("/fork", "needs a name"),
        ("/fork a\n/fork a", "already"),
    ],
)
def test_a_command_that_cannot_be_done_says_why(client, target, script, cause):
    result = command(target, "chat", stdin=script)
    assert result.returncode == 1
    assert cause in result.stderr
    assert len(client.list_sessions().sessions) == script.count("\n")
