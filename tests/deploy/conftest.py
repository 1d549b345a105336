import pytest
from cluster import Namespace, control_plane
from container import need_sandbox
from hub import serving_hub
from node import Node
from release import Release
from roots import bare_debian


@pytest.fixture(scope="session")
def bare(tmp_path_factory):
    """Tests change only copies of it."""
    return bare_debian(tmp_path_factory.mktemp("debian") / "root")


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def namespace(cluster):
    return Namespace(cluster)


@pytest.fixture(scope="session")
def hub():
    with serving_hub() as url:
        yield url


@pytest.fixture
def release(namespace, hub, tmp_path):
    need_sandbox()
    with Node(namespace, tmp_path) as node:
        yield Release(node, hub)
