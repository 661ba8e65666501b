import contextlib
import runpy
from pathlib import Path

import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from saga_overlay._recovery import branch_resolver
from saga_overlay.backend import OpenOptions
from saga_overlay.testing import AdapterConformance, Conformance
from saga_overlay_backends.fsspec import open_backend
from saga_overlay_backends.local import LocalBackend
from saga_overlay_backends.memory import MemoryBackend
from tests.support.storages import CONDITIONAL, make_storage
from tests.support.sweeps import points


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(branch_resolver, "PAUSES", (0, 0, 0))


@pytest.mark.variants("test_each_call_fails", quick=1)
class TestLocal(Conformance):
    def make_backend(self, tmp_path):
        return LocalBackend(tmp_path)


@pytest.mark.variants("test_each_call_fails", quick=1)
class TestMemory(Conformance):
    def make_backend(self, tmp_path):
        return MemoryBackend()


class TestAnyFilesystem(Conformance):
    """fsspec's memory filesystem has no rename, so files are written in place."""

    def sweep(self):
        return points(densely=4)

    def make_backend(self, tmp_path):
        MemoryFileSystem.store.clear()
        return open_backend(DirFileSystem(f"/{tmp_path.name}", MemoryFileSystem()), OpenOptions())


@pytest.mark.variants(slow=2)
class TestServers(Conformance):
    def sweep(self):
        return points()

    @pytest.fixture(params=[*CONDITIONAL, "sftp"])
    def backend(self, request, tmp_path):
        storage = make_storage(request.param, tmp_path)
        options = OpenOptions(storage_options=storage.options)
        with contextlib.closing(open_backend(storage.url, options)) as backend:
            yield backend
        if not backend.claimants():
            assert [name for name in storage.leftovers() if not name.startswith("kept/")] == []


@pytest.mark.variants(quick=0, slow=1)
class TestAdapter(AdapterConformance):
    """The example in the manual."""

    def sweep(self):
        return points(densely=4)

    def make_adapter(self, tmp_path):
        example = runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/sqlite_adapter.py"))
        return example["SQLiteAdapter"](tmp_path / "bucket.db")
