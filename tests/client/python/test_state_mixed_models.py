"""Version 2 state dicts between real workers, Python, the kvrelay command and HTTP."""

import pytest
import safetensors

import kvrelay
from harness.calls import GREEDY, command, command_json, open_http
from harness.paths import DATA
from harness.workers import Fleet, with_tokenizer

# The small vocabularies of these models have all of these ids.
IDS = [3 + 7 * i % 57 for i in range(40)]


class Pair:
    """A prefill worker and a decode worker, with a client of the latter."""

    def __init__(self, fleet, folder):
        flags = ("--kv-dtype", "f32", "--kv-memory", "16MiB")
        self.prefill = fleet.prefill(*flags, model=folder)
        self.decode = fleet.decode(*flags, model=folder)
        self.client = fleet.client(self.decode)

    def create_family(self):
        """A session, an empty one, and a fork that has gone on."""
        parent = self.client.create_session()
        parent.append(IDS)
        fork = parent.fork()
        fork.append([9, 8, 7])
        return [parent, self.client.create_session(), fork]


# One has recurrent layers. The other has heads that differ, and layers that keep nothing.
@pytest.fixture(scope="module", params=["qwen3_5", "gemma4_text"])
def pair(request, tmp_path_factory):
    folder = with_tokenizer(request.param, tmp_path_factory.mktemp(request.param))
    with Fleet() as fleet:
        yield Pair(fleet, folder)


def tensors_of(path):
    return dict(safetensors.deserialize(path.read_bytes()))


def answer(session):
    return session.generate([9], **GREEDY, logprobs=0).choices


@pytest.mark.parametrize(
    ("form", "flags"),
    [
        ({"page_size": 5}, ["--page-size=5"]),
        ({"dtype": "int8"}, ["--dtype=int8"]),
        ({"dense": True}, ["--format=dense"]),
    ],
    ids=["paged", "int8", "dense"],
)
def test_python_the_command_and_http_export_the_same_tensors(pair, tmp_path, form, flags):
    family = pair.create_family()
    ids = [session.id for session in family]
    python, cli, http = (tmp_path / name for name in ("python", "cli", "http"))
    pair.client.export_sessions(family, python, **form)
    command_json(pair.decode.grpc, "session", "export", *ids, cli, *flags)
    body = {"session_ids": ids, **form} | ({"dtype": "D_TYPE_INT8"} if "dtype" in form else {})
    with open_http(f"{pair.decode.url}/v1/sessions/export", body) as reply:
        http.write_bytes(reply.read())
    assert tensors_of(python) == tensors_of(cli) == tensors_of(http)
    assert cli.read_bytes() == http.read_bytes()

    kvrelay.save_state_dict(kvrelay.load_state_dict(cli), cli)
    assert tensors_of(cli) == tensors_of(python)


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("importer", ["python", "command", "http"])
def test_imported_sessions_answer_as_their_originals(pair, path, importer, dense):
    family, names = pair.create_family(), [f"{importer}-{dense}-{i}" for i in range(3)]
    pair.client.export_sessions(family, path, dense=dense)
    state = kvrelay.load_state_dict(path)
    state.tokens = []  # Without its ids, the worker cannot find this state in its own cache.
    kvrelay.save_state_dict(state, path)
    if importer == "python":
        pair.client.import_sessions(path, names)
    elif importer == "command":
        command_json(pair.decode.grpc, "session", "import", *names, path)
    else:
        url = f"{pair.decode.url}/v1/sessions/import?names={'&names='.join(names)}"
        with open_http(url, path.read_bytes()) as reply:
            assert reply.status == 200, reply.read()
    for name, original in zip(names, family, strict=True):
        assert answer(pair.client.find_session(name)) == answer(original)


def test_the_result_of_a_prefill_worker_is_what_a_session_holds(pair, tmp_path):
    session = pair.client.create_session()
    session.append(IDS)
    session.save(tmp_path / "session")
    kvrelay.save_prefill(pair.prefill.grpc, IDS, tmp_path / "python")
    assert tensors_of(tmp_path / "python") == tensors_of(tmp_path / "session")

    session.save(tmp_path / "session", dense=True)
    flags = ["--prefill", pair.prefill.grpc, "--format=dense", "--dtype=f32"]
    flags += ["--token-ids", ",".join(map(str, IDS))]
    result = command(pair.decode.grpc, "prefill", tmp_path / "cli", *flags)
    assert result.returncode == 0, result.stderr
    assert tensors_of(tmp_path / "cli") == tensors_of(tmp_path / "session")


def test_a_file_with_other_layers_is_refused_with_both_geometries(pair):
    sample = DATA / "state/v2/dense.safetensors"
    with pytest.raises(kvrelay.FailedPreconditionError, match="4 layers .*[56] layers"):
        pair.client.import_sessions(sample, trust_geometry=True)
