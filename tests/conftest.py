"""The fixtures of the Python tests."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import kvrelay
from harness.processes import TIMEOUT_SECONDS
from harness.workers import Fleet, client_of, remote, started


@pytest.fixture
def fleet():
    with Fleet() as fleet:
        yield fleet


@pytest.fixture(scope="session")
def shared_prefill():
    with started("prefill") as worker:
        yield worker


@pytest.fixture(scope="session")
def prefill_target(shared_prefill):
    return shared_prefill.grpc


@pytest.fixture(scope="session")
def target(prefill_target):
    """The address of a decode worker that the tests share. It has its default settings."""
    with started("decode", "--prefill", prefill_target) as worker:
        yield worker.grpc


@pytest.fixture(scope="session")
def served(shared_prefill):
    """A decode worker that has every prompt prefilled remotely, and calls its model "tiny"."""
    with started("decode", *remote(shared_prefill), "--served-model-name", "tiny") as worker:
        yield worker


@pytest.fixture(scope="session")
def alone():
    """A client of a decode worker that nothing disturbs. Its answers are the expected ones."""
    with client_of("decode") as client:
        yield client


@pytest.fixture
def client(target):
    """A client of `target`, which has no sessions when the test starts."""
    with kvrelay.Client(target, timeout=TIMEOUT_SECONDS) as client:
        yield client
        for info in client.list_sessions().sessions:
            client.session(info.id).delete()


@pytest.fixture
def session(client):
    return client.create_session()


@pytest.fixture
def path(tmp_path):
    """Where a test may write a state file."""
    return tmp_path / "state.safetensors"


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor(200)
    yield pool
    pool.shutdown(wait=False)  # After a failure, its calls end when their workers do.
