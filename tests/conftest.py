import gc
import os
import signal

import pytest

from tests.services.proxy import Proxy
from tests.support.examples import EXAMPLES
from tests.support.faults import SystemCalls
from tests.support.mounts import Mounts
from tests.support.places import Place
from tests.support.storages import make_storage
from tests.support.trees import Disk

pytest_plugins = ["tests.support.tiers"]
pytest.register_assert_rewrite(
    "tests.support.bank", "tests.support.scenario", "tests.support.scripts"
)


def pytest_configure():
    # A shell starts a background job with Ctrl-C ignored, and some tests press it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Or each of the hundreds of commands that the tests start compiles the library anew.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_collection_finish():
    gc.freeze()  # Or each full collection, in each forked child too, walks all that was imported.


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


@pytest.fixture(params=["local", "memory", "seaweedfs", "sftp"])
def storage(request, tmp_path):
    return make_storage(request.param, tmp_path)


@pytest.fixture(params=["local", "seaweedfs"])
def place(request, tmp_path):
    return Place(make_storage(request.param, tmp_path))


@pytest.fixture
def bucket(request):
    """SeaweedFS, unless the test is marked with :func:`tests.support.storages.on`."""
    return make_storage(getattr(request, "param", "seaweedfs"), None)


@pytest.fixture
def proxy(bucket):
    with Proxy(bucket.port) as started:
        yield started


@pytest.fixture
def calls(monkeypatch):
    return SystemCalls(monkeypatch)


@pytest.fixture
def examples(request):
    """Those of the manual that this test is named for, in tests/support/examples.py."""
    found = [each for each in EXAMPLES if f"tests/{each.run_by}" == request.node.nodeid]
    assert found
    return found


@pytest.fixture
def mounts(tmp_path):
    with Mounts(tmp_path) as made:
        yield made
