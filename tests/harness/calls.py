"""Short ways to make requests and to read replies."""

import json
import urllib.error
import urllib.request

import kvrelay
from harness.paths import BIN
from harness.processes import TIMEOUT_SECONDS, run

GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def user(text):
    return [{"role": "user", "content": text}]


def ids(count, first=10):
    """A prompt of token ids. Prompts with different values of `first` share no prefix."""
    return [first + i % 900 for i in range(count)]


def open_http(url, body=None, headers=None, method=None):
    """Sends a request, and returns the response unread. A body that is not bytes goes as JSON."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    try:
        request = urllib.request.Request(url, data, headers or {}, method=method)
        return _opener.open(request, timeout=TIMEOUT_SECONDS)
    except urllib.error.HTTPError as response:
        return response


def http(url, body=None, headers=None, method=None):
    """Sends a request, and returns the status and the text of the response."""
    with open_http(url, body, headers, method) as response:
        return response.status, response.read().decode()


def post_json(url, **body):
    """Sends a request that must succeed, and returns the parsed response."""
    status, text = http(url, body)
    assert status == 200, text
    return json.loads(text)


def command(target, *words, **options):
    """Runs `kvrelay` against a worker, and returns the finished Process."""
    return run(BIN / "kvrelay", *words, "--target", target, **options)


def command_json(target, *words, **options):
    """Runs `kvrelay --json`, which must succeed, and returns the parsed output."""
    result = command(target, *words, "--json", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def occupy(client, **options):
    """Starts a stream that keeps its place in the batch until it is closed."""
    window = kvrelay.Window(1, 2)
    stream = client.stream([5], max_tokens=1 << 24, ignore_eos=True, window=window, **options)
    next(stream)
    return stream


def answer_of(pieces):
    """Each choice's tokens, text and finish reasons, from a reply or the pieces of a stream."""
    choices = {}
    for piece in [pieces] if isinstance(pieces, kvrelay.Completion) else pieces:
        for choice in piece.choices:
            tokens, text, ends = choices.get(choice.index, ([], "", []))
            ends = [*ends, choice.finish_reason] if choice.finish_reason else ends
            choices[choice.index] = (tokens + choice.token_ids, text + choice.text, ends)
    return choices


def read_when_generated(worker, path, body):
    """The bytes of an HTTP stream, none of which are read while the worker still generates."""
    with open_http(worker.url + path, body) as stream:
        assert stream.status == 200
        worker.await_no_requests()
        return stream.read()


def complete_locally(worker, prompt, max_tokens):
    """Asks for the prompt's logprobs too, so that the decode worker must compute it itself."""
    fields = {"echo": True, "logprobs": 0, "max_tokens": max_tokens, "ignore_eos": True}
    return post_json(worker.url + "/v1/completions", prompt=prompt, **fields)
