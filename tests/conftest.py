import os

import pytest

from saga_overlay_backends.memory import MemoryBackend
from tests.support.faults import SystemCalls
from tests.support.mounts import Mounts
from tests.support.trees import Disk, Memory

pytest.register_assert_rewrite("tests.support.scenario")


@pytest.fixture(autouse=True)
def state_home(tmp_path_factory, monkeypatch):
    """Keeps artifacts out of the real state directory, and fixes the umask."""
    home = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("XDG_STATE_HOME", str(home))
    before = os.umask(0o022)
    yield home
    os.umask(before)


@pytest.fixture
def disk(tmp_path):
    return Disk(tmp_path / "root")


@pytest.fixture(params=["local", "memory"])
def storage(request, tmp_path):
    return Disk(tmp_path / "root") if request.param == "local" else Memory(MemoryBackend())


@pytest.fixture
def calls(monkeypatch):
    return SystemCalls(monkeypatch)


@pytest.fixture
def mounts(tmp_path):
    with Mounts(tmp_path) as made:
        yield made
