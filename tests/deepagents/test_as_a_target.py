"""A deepagents backend as the target of a transaction."""

import pytest
from deepagents.backends import CompositeBackend, FilesystemBackend, StateBackend, StoreBackend
from deepagents.backends.protocol import BackendProtocol, FileDownloadResponse, FileUploadResponse
from langchain_core.tools import tool
from langgraph.store.memory import InMemoryStore

import saga_overlay as so
from saga_overlay import sync
from saga_overlay._api.targets import open_backend
from saga_overlay._recovery import branch_resolver
from saga_overlay.backend import OpenOptions
from saga_overlay.deepagents import SagaBackend
from saga_overlay.testing import Conformance
from tests.deepagents.support import LEASE, NEW, OLD, agent, run, use
from tests.support.processes import crash


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(branch_resolver, "PAUSES", (0, 0, 0))


def in_a_store():
    return StoreBackend(store=InMemoryStore(), namespace=lambda _: ("files",))


class Subclass(FilesystemBackend):
    """It may do more than reach a directory, so it is used through the protocol."""


class Thinned(Conformance):
    """The other three ways to fail each call run on the same code, over a memory filesystem."""

    def test_each_call_fails(self, backend):
        super().test_each_call_fails(backend, after=True, for_good=False)


@pytest.mark.variants("test_each_call_fails", "test_large_files", quick=1)
class TestOnDirectories(Thinned):
    def make_backend(self, tmp_path):
        return open_backend(Subclass(tmp_path, virtual_mode=True), OpenOptions())


@pytest.mark.variants("test_each_call_fails", "test_large_files", slow=1)
class TestOnKeys(Thinned):
    def make_backend(self, tmp_path):
        return open_backend(in_a_store(), OpenOptions())


def content(backend, *paths):
    return [response.content for response in backend.download_files(list(paths))]


def test_it_claims_no_capability():
    with sync.open_store(in_a_store()) as store:
        assert store.capabilities == so.Capabilities()
        assert not any(getattr(store.capabilities, n) for n in ["atomic_write", "durable"])
    with pytest.raises(so.UnsupportedError, match="conditional_write"):
        with sync.open_store(in_a_store(), require="conditional_write"):
            pass


@pytest.mark.asyncio
async def test_a_rollback_spans_the_routes_of_a_composite(disk):
    backend = CompositeBackend(FilesystemBackend(disk.root), {"/memories/": in_a_store()})
    backend.upload_files([("/a", b"old"), ("/memories/b", b"\xffold")])
    with pytest.raises(KeyError):
        async with so.transaction(backend) as tx:
            await tx.write("a", "new")
            await tx.append("memories/b", b"\r\nnew")
            await tx.publish()
            assert content(backend, "/a", "/memories/b") == [b"new", b"\xffold\r\nnew"]
            raise KeyError
    assert content(backend, "/a", "/memories/b") == [b"old", b"\xffold"]


def test_a_kill_is_recovered(disk):
    disk.fill(OLD)
    backend = Subclass(disk.root)
    crash(backend, lambda tx: [tx.write(*file) for file in NEW.items()], lease=LEASE)
    assert disk.files() == NEW
    with sync.open_store(backend, lease=LEASE) as store:
        assert len(store.recover().rolled_back) == 1
    assert disk.files() == OLD


def test_deleting_a_file_never_takes_the_files_below_its_name():
    backend = in_a_store()
    backend.upload_files([("/a", b"file"), ("/a/child", b"child")])
    with pytest.raises(so.StorageError, match="below that name"):
        with sync.transaction(backend) as tx:
            tx.delete("a")
    assert content(backend, "/a", "/a/child") == [b"file", b"child"]


def test_a_failed_read_is_not_a_missing_file(disk):
    class Denying(FilesystemBackend):
        def download_files(self, paths):
            if paths == ["/log"]:
                return [FileDownloadResponse(path="/log", error="permission_denied")]
            return super().download_files(paths)

    disk.fill({"log": b"history", "a..b": b"history"})
    for name in disk.files():
        with pytest.raises(so.StorageError), sync.transaction(Denying(disk.root)) as tx:
            tx.exists(name)
    assert set(disk.files().values()) == {b"history"}


def test_it_gets_turns_from_a_saga_backend():
    inner = in_a_store()
    with SagaBackend(inner) as backend:
        backend.write("/d/a", "old")
        with pytest.raises(KeyError), backend.transaction():
            assert backend.edit("/d/a", "old", "new").occurrences == 1
            raise KeyError
        assert backend.ls("/").entries == [{"path": "/d/", "is_dir": True, "size": 0}]
    assert content(inner, "/d/a") == [b"old"]


@pytest.mark.parametrize("fails", [False, True])
def test_the_state_of_a_running_graph(how, fails):
    @tool
    def work() -> str:
        """Changes two files."""
        with pytest.raises(so.StorageError, match="inside a LangGraph graph"):
            SagaBackend(StateBackend())  # It would serve later runs from this one's state.
        with sync.transaction(StateBackend()) as tx:
            tx.write("a", "new")
            tx.write("b", "new")
            tx.publish()
            if fails:
                tx.rollback()
        return "done"

    script = [use("write_file", file_path="/a", content="old"), use("work")]
    state = run(agent(StateBackend(), script, tools=[work], middleware=[]), how)
    files = {k: v["content"] for k, v in state["files"].items() if not k.startswith("/.saga/")}
    assert files == ({"/a": "old"} if fails else {"/a": "new", "/b": "new"})


def in_a_composite(root):
    return CompositeBackend(FilesystemBackend(root), {"/memories/": in_a_store()})


@pytest.mark.parametrize("kind", [FilesystemBackend, Subclass, in_a_composite])
def test_private_files_behind_a_filesystem_backend_stay_private(disk, kind):
    def modes():
        found = [p for p in disk.root.rglob("*") if p.is_file() and b"secret" in p.read_bytes()]
        return [path.stat().st_mode & 0o777 for path in found]

    disk.fill(old := dict.fromkeys(["replaced", "moved", "deleted"], b"secret"))
    for name in old:
        (disk.root / name).chmod(0o600)
    (disk.root / "there").write_text("open to all")
    with sync.open_store(kind(disk.root)) as store:
        with store.transaction(undoable=True) as tx:
            tx.write("replaced", "new")
            tx.delete("there")
            tx.move("moved", "there")
            tx.delete("deleted")
        assert len(modes()) > 1 and set(modes()) == {0o600}
        store.undo(tx.result.id)
    assert disk.files() == old | {"there": b"open to all"} and set(modes()) == {0o600}
    assert (disk.root / ".saga").stat().st_mode & 0o077 == 0 or kind is FilesystemBackend


@pytest.mark.parametrize("how", ["rollback", "undo"])
def test_an_open_file_is_open_again_once_a_private_one_has_left_it(disk, how):
    class Subclass(FilesystemBackend):
        pass

    disk.fill({"secret": b"secret", "open": b"open"})
    modes = {"secret": 0o600, "open": 0o664}
    for name, mode in modes.items():
        (disk.root / name).chmod(mode)
    with sync.open_store(Subclass(disk.root)) as store:
        with store.transaction(undoable=True) as tx:
            tx.move("secret", "open", overwrite=True)
            tx.publish()
            assert (disk.root / "open").stat().st_mode & 0o777 == 0o600
            if how == "rollback":
                tx.rollback()
        if how == "undo":
            store.undo(tx.result.id)
    assert {name: (disk.root / name).stat().st_mode & 0o777 for name in modes} == modes


def test_a_private_file_is_not_begun_where_the_backend_refuses_it(disk):
    class Refusing(FilesystemBackend):
        def upload_files(self, files):
            if files[0][0] == "/there":
                return [FileUploadResponse(path="/there", error="permission_denied")]
            return super().upload_files(files)

    disk.fill({"a": b"secret"})
    (disk.root / "a").chmod(0o600)
    with pytest.raises(so.StorageError), sync.transaction(Refusing(disk.root)) as tx:
        tx.move("a", "there")
    assert disk.files() == {"a": b"secret"}


def test_a_store_that_was_begun_through_the_protocol_keeps_its_history(disk):
    with sync.transaction(Subclass(disk.root), undoable=True) as tx:
        tx.write("a", "one")
    with sync.open_store(FilesystemBackend(disk.root)) as store:
        store.undo(tx.result.id)
    assert disk.files() == {}


@pytest.mark.parametrize("kind", [FilesystemBackend, Subclass])
def test_the_root(disk, kind):
    with sync.transaction(kind(disk.root), storage_options={"root": "/w/"}) as tx:
        tx.write("a", "one")
    assert (disk.root / "w/a").read_bytes() == b"one"
    assert [path.name for path in disk.root.iterdir()] == ["w"]
    unconfined = kind(disk.root / "w", virtual_mode=False)
    with sync.open_store(unconfined, read_only=True) as store:
        assert (store.list(), store.read("a")) == (["a"], b"one")


def test_what_cannot_be_a_target_is_refused_by_name(disk):
    class NoDelete(FilesystemBackend):
        delete = BackendProtocol.delete

    for target, options, words in [
        (NoDelete(disk.root), {}, "has no delete"),
        (StateBackend(), {}, "inside a LangGraph graph"),
        (SagaBackend(disk.root), {}, "open its target"),
        (in_a_store(), {"root": "w"}, "root must be"),
        (in_a_store(), {"region": "x"}, "no option 'region'"),
        ("deepagents://StoreBackend", {}, "no URL opens"),
    ]:
        with pytest.raises(so.SagaError, match=words):
            with sync.open_store(target, storage_options=options):
                pass
    assert disk.files() == {}
