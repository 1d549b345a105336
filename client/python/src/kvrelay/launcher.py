"""Runs `kvrelay up` for the length of a `with` block."""

import collections
import contextlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from kvrelay.client import Client
from kvrelay.errors import KvrelayError
from kvrelay.options import Tls
from kvrelay.state.safetensors import StrPath

_DEFAULT_FLAGS: Mapping[str, object] = {
    "listen": "127.0.0.1:0",
    "http": "127.0.0.1:0",
    "state_dir": "off",
    "log_level": "warning",
}
_SWITCHES = ("--allow-anonymous", "--gateway-metrics")
_NUM_QUOTED_LINES = 5


class LaunchedClient(Client):
    """A client of the workers that `launch` has started, with their addresses for other clients."""

    target: str
    """The decode worker's gRPC address."""
    url: str
    """The root of its HTTP API, such as "http://127.0.0.1:41234"."""


@contextlib.contextmanager
def launch(
    model: StrPath,
    *,
    program: StrPath = "kvrelay",
    api_key: str | None = None,
    tls: Tls | bool = False,
    **flags: object,
) -> Iterator[LaunchedClient]:
    """Serves `model`, and gives a client once it is ready. The workers stop with the block.

    `flags` are those of `kvrelay up`, as in `kv_memory="1GiB"`. A switch is True or False, a list
    repeats a flag, and None keeps the default. `api_key` and `tls` are the client's.
    """
    flags = {**_DEFAULT_FLAGS, **{name: v for name, v in flags.items() if v is not None}}
    # The workers stop when their input ends, and so also if this process is killed. In a session of
    # their own they do not get the Ctrl-C that interrupts a call.
    command = [_find(program), "up", "--stop-on-eof", f"--model={os.fspath(model)}"]
    with subprocess.Popen(
        [*command, *_words(flags)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        assert process.stdout and process.stderr
        last_lines: collections.deque[str] = collections.deque(maxlen=_NUM_QUOTED_LINES)
        relay = threading.Thread(target=_relay, args=(process.stderr, last_lines), daemon=True)
        relay.start()
        try:
            ready = re.search(r"ready grpc=(\S+) http=(\S+)", process.stdout.readline())
            if not ready:
                relay.join()
                raise KvrelayError(f"the workers did not start:\n{''.join(last_lines).rstrip()}")
            with LaunchedClient(ready[1], api_key=api_key, tls=tls) as client:
                client.target, client.url = ready[1], f"{'https' if tls else 'http'}://{ready[2]}"
                try:
                    yield client
                finally:
                    if flags["state_dir"] == "off" and "peers" not in flags:
                        _delete_sessions(client)
        finally:
            process.terminate()
            relay.join()


def _delete_sessions(client: Client) -> None:
    """Otherwise the worker would report them as lost."""
    with contextlib.suppress(KvrelayError):
        for session in client.list_sessions().sessions:
            client.session(session.id).delete()


def _find(program: StrPath) -> str:
    """Looks in the platform wheel, then in this Python environment, and then on the path."""
    in_wheel = Path(__file__).parents[1] / "kvrelay_programs/bin"
    folders = [str(in_wheel), sysconfig.get_path("scripts"), *os.get_exec_path()]
    if found := shutil.which(os.fspath(program), path=os.pathsep.join(folders)):
        return found
    raise FileNotFoundError(f"cannot find {program}; install kvrelay's programs, or give program=")


def _words(flags: Mapping[str, object]) -> Iterator[str]:
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        for each in value if isinstance(value, list | tuple) else [value]:
            if not isinstance(each, bool):
                yield f"{flag}={each}"
            elif flag not in _SWITCHES:
                raise TypeError(f'{flag} is not a switch; give its value, as in {name}="off"')
            elif each:
                yield flag


def _relay(log: Iterable[str], last_lines: collections.deque[str]) -> None:
    for line in log:
        last_lines.append(line)
        with contextlib.suppress(OSError, ValueError):  # The workers must never block on their log.
            sys.stderr.write(line)
