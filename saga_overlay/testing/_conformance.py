"""What every backend must do, checked through the public API and the backend contract alone."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay._commit.coordinator import new_id
from saga_overlay.backend import (
    MISSING,
    Action,
    Backend,
    Entry,
    Kind,
    Operation,
    Staging,
    Verdict,
    no_tick,
)
from saga_overlay.testing._faults import Fault, FaultyBackend

_OLD = {"replace": b"old", "log": b"1", "move": b"moving", "folder/in/file": b"in", "file": b"f"}
_NEW = {"replace": b"newest", "log": b"123", "new/moved": b"moving", "file/child": b"c"}
_NAMES = [
    *("f1", "f[1]", "f*", "f?", "a", "a?versionId=1", "a#b", "a%41", "aA", "a+b", "a b"),
    *("a&b=c;d", "{x,y}", 'it\'s "q"', "-dash", "~", "é", "файл", "文件/😀", "d[0]/x", "d0/x"),
]


class Conformance:
    """Subclass it as ``Test...``, and define ``make_backend`` or the fixture ``backend``.

    A test of a capability that the backend does not report is skipped.
    """

    def make_backend(self, tmp_path: Path) -> Backend:
        """A backend for a new, empty store. It is closed after the test."""
        raise NotImplementedError("define make_backend(self, tmp_path)")

    def sweep(self) -> Iterator[int]:
        """The numbers of the calls to fail, in turn. For slow storage, override it to skip some."""
        return itertools.count()

    @pytest.fixture
    def backend(self, tmp_path: Path) -> Iterator[Backend]:
        with contextlib.closing(self.make_backend(tmp_path)) as made:
            yield made

    @pytest.fixture(autouse=True)
    def _private_artifacts(self, tmp_path_factory: Any, monkeypatch: pytest.MonkeyPatch) -> None:
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))

    @pytest.mark.parametrize("commit", [True, False], ids=["commit", "rollback"])
    def test_every_kind_of_change(self, backend: Backend, commit: bool) -> None:
        _fill(backend, _OLD, "s")
        with sync.transaction(backend) as tx:
            _change(tx, "s")
            assert _files(backend, "s") == _NEW
            if not commit:
                tx.rollback()
        assert _files(backend, "s") == (_NEW if commit else _OLD)
        assert backend.claimants() == []

    def test_history_undo_and_gc(self, backend: Backend) -> None:
        old = _OLD | {"replace": bytes(2 << 20)}
        _fill(backend, old, "s")
        with sync.open_store(backend) as store:
            with store.transaction(undoable=True) as tx:
                _change(tx, "s")
            assert store.gc(older_than=3600) == so.GcReport()
            assert store.history() == [tx.result]
            undo = store.undo(tx.id)
            assert _digests(_files(backend, "s")) == _digests(old)
            assert store.gc(keep_last=0).history == (undo.id, tx.id)
        assert (backend.retention.history(), backend.retention.leftovers()) == ([], [])

    def test_a_recoverer_writes_the_history_of_a_commit(self, backend: Backend) -> None:
        _fill(backend, _OLD, "s")
        with sync.transaction(FaultyBackend(backend, Fault(call="finish")), undoable=True) as tx:
            _change(tx, "s")
        with sync.open_store(backend) as store:
            assert store.recover().committed == (tx.id,)
            store.undo(tx.id)
            store.gc(keep_last=0)
        assert _files(backend, "s") == _OLD

    @pytest.mark.parametrize("outcome", ["committed", "rolled-back"])
    def test_detach_and_resume(self, backend: Backend, outcome: str) -> None:
        _fill(backend, _OLD, "s")
        with sync.open_store(backend) as store:
            with store.transaction() as tx:
                _change(tx, "s")
                tx.detach(ttl=3600)
            with store.resume(tx.id) as tx:
                tx.write("s/replace", b"later")
                tx.publish()
                if outcome == "rolled-back":
                    tx.rollback()
            with pytest.raises(so.TransactionClosedError) as caught, store.resume(tx.id):
                pass
            assert (caught.value.outcome, store.pending()) == (outcome, [])
            assert tx.id in store.gc(older_than=0).leftovers
        new = _NEW | {"replace": b"later"}
        assert _files(backend, "s") == (new if outcome == "committed" else _OLD)
        assert backend.load_ending(tx.id) is None

    def test_a_lead_frees_its_files_and_keeps_its_decision(
        self, backend: Backend, tmp_path_factory: Any
    ) -> None:
        with (
            sync.open_store(backend) as lead,
            sync.open_store(tmp_path_factory.mktemp("o")) as other,
        ):
            faulty = FaultyBackend(other._inner._backend, Fault(1, call="decide", for_good=True))
            with lead.transaction() as tx:
                tx.write("a", b"1")
                tx.join(faulty).write("a", b"1")
            lead.run(lambda later: later.append("a", b"2"))
            assert other.recover(stores=[lead]).committed == (tx.id,)
            assert (lead.read("a"), other.read("a"), lead.pending()) == (b"12", b"1", [])

    def test_a_snapshot_shows_nothing_uncommitted(self, backend: Backend) -> None:
        _fill(backend, _OLD, "s")
        _crash(backend, "s")
        with sync.open_store(backend) as store:
            assert store.snapshot("s") == {f"s/{name}": data for name, data in _OLD.items()}
            copies = backend.capture("s", {})
            assert backend.changed("s", copies, ()) == []
            _intrude(backend, "s/replace")
            assert backend.changed("s", copies, ()) == ["s/replace"]
            assert backend.changed("s", copies, ["s/replace"]) == []

    def test_a_rollback_removes_the_parents_that_it_made(self, backend: Backend) -> None:
        with sync.transaction(backend) as tx:
            tx.write("a/b/c", b"")
            tx.publish()
            tx.rollback()
        assert backend.scan("") == {}

    def test_a_directory_becomes_a_file_and_back(self, backend: Backend) -> None:
        _fill(backend, {"a/b/c": b"deep"})
        with sync.transaction(backend) as tx:
            tx.delete("a", recursive=True)
            tx.write("a", b"flat")
            tx.publish()
            assert _files(backend) == {"a": b"flat"}
            tx.rollback()
        assert _files(backend) == {"a/b/c": b"deep"}

    def test_kinds_sizes_and_digests(self, backend: Backend) -> None:
        _fill(backend, {"d/empty": b"", "d/full": b"abc", "dd": b"x"})
        found = backend.inspect(["d", "d/empty", "d/full", "d/full/below", "no/ne"], digest=True)
        kinds = [Kind.DIRECTORY, Kind.FILE, Kind.FILE, Kind.MISSING, Kind.MISSING]
        assert [entry.kind for entry in found.values()] == kinds
        assert (found["d/full"].size, found["d/full"].sha256) == (3, _sha256(b"abc"))
        assert found["d/empty"].sha256 == _sha256(b"")
        assert (backend.open("d"), backend.open("none")) == (Kind.DIRECTORY, Kind.MISSING)
        assert backend.scan("d") == {"d/empty": Kind.FILE, "d/full": Kind.FILE}
        assert backend.scan("none") == backend.scan("dd") == {}
        assert backend.scan("", lambda path, _: path == "d") == {"d": Kind.SKIPPED, "dd": Kind.FILE}

    def test_a_name_means_that_file_and_no_other(self, backend: Backend) -> None:
        files = {name: name.encode() for name in _NAMES}
        _fill(backend, files)
        assert _files(backend) == files
        for commit in (False, True):
            with sync.transaction(backend) as tx:
                for name in ("f[1]", "f*", "a#b", "a+b"):
                    tx.delete(name)
                tx.delete("d[0]", recursive=True)
                for name in ("f?", "a?versionId=1", "a%41", "文件/😀"):
                    tx.append(name, b"!")
                tx.publish()
                if not commit:
                    tx.rollback()
            assert commit or _files(backend) == files
        for name in ("f[1]", "f*", "a#b", "a+b", "d[0]/x"):
            del files[name]
        for name in ("f?", "a?versionId=1", "a%41", "文件/😀"):
            files[name] += b"!"
        assert _files(backend) == files

    @pytest.mark.parametrize("change", ["write", "append", "delete"])
    def test_large_files(self, backend: Backend, change: str) -> None:
        old, more = random.Random(0).randbytes(9 << 20), random.Random(1).randbytes(9 << 20)
        new = {"write": {"big": more}, "append": {"big": old + more[:99]}, "delete": {}}[change]
        _fill(backend, {"big": old})
        with sync.transaction(backend) as tx:
            if change == "delete":
                tx.delete("big")
            else:
                getattr(tx, change)("big", more if change == "write" else more[:99])
            tx.publish()
            assert _digests(_files(backend)) == _digests(new)
            tx.rollback()
        assert _digests(_files(backend)) == _digests({"big": old})

    def test_native_append_does_not_read_the_file(self, backend: Backend) -> None:
        _require(backend, "native_append")
        _fill(backend, {"log": b"1"})
        with sync.transaction(FaultyBackend(backend, Fault(call="open"))) as tx:
            tx.append("log", b"2")
        assert tx.result is not None and tx.result.changes[0].kind == "append"
        assert _files(backend) == {"log": b"12"}

    def test_rivals_lose_nothing(self, backend: Backend) -> None:
        def count(tx: sync.Transaction) -> None:
            tx.write("n", str(int(tx.read("n")) + 1))
            tx.append("log", b"+")

        def work(_: int) -> None:
            with sync.open_store(backend) as store:
                for _ in range(3):
                    store.run(count, retries=50)

        _fill(backend, {"n": b"0"})
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
        assert _files(backend) == {"n": b"12", "log": b"+" * 12}

    def test_a_live_transaction_is_seen_and_left_alone(self, backend: Backend) -> None:
        with sync.open_store(backend) as store, store.transaction() as tx:
            tx.write("a", b"x")
            tx.publish()
            assert [(p.id, p.state, p.paths) for p in store.pending()] == [
                (tx.id, "active", ("a",))
            ]
            assert backend.adopt(tx.id) is None
            assert store.list() == ["a"]

    @pytest.mark.parametrize("path", ["replace", "create", "delete"])
    def test_an_outside_write_before_the_swap_wins(self, backend: Backend, path: str) -> None:
        _require(backend, "conditional_delete" if path == "delete" else "conditional_write")
        old = {"replace": b"old", "delete": b"old"}
        _fill(backend, old)
        faulty = FaultyBackend(backend, _before("publish", lambda: _intrude(backend, path)))
        with pytest.raises(so.ConflictError) as caught, sync.transaction(faulty) as tx:
            tx.write("replace", b"new")
            tx.write("create", b"new")
            tx.delete("delete")
        assert caught.value.paths == (path,)
        assert _files(backend) == old | {path: b"theirs"}

    @pytest.mark.parametrize("resolve", ["keep-current", "restore"])
    def test_an_outside_write_after_the_swap_survives(self, backend: Backend, resolve: Any) -> None:
        _fill(backend, {"a": b"old", "b": b"old"})
        faulty = FaultyBackend(backend, _before("verify", lambda: _intrude(backend, "a")))
        with pytest.raises(so.RollbackError) as caught, sync.transaction(faulty) as tx:
            tx.write("a", b"new")
            tx.write("b", b"new")
        [backup] = caught.value.recovery.backups
        assert (backup.target, backup.backup_exists) == ("a", True)
        assert backup.backup_sha256 == _sha256(b"old")
        assert _files(backend) == {"a": b"theirs", "b": b"old"}
        with sync.open_store(backend) as store:
            assert [pending.state for pending in store.pending()] == ["rollback-incomplete"]
            with pytest.raises(so.RecoveryRequiredError) as again:
                store.recover()
            assert again.value.report is not None and len(again.value.report.unresolved) == 1
            assert [kept.path for kept in store.recover(resolve=resolve).kept] == ["a"]
            assert store.pending() == []
        assert _files(backend) == {"a": b"old" if resolve == "restore" else b"theirs", "b": b"old"}

    def test_the_next_transaction_heals_a_crash(self, backend: Backend) -> None:
        _fill(backend, _OLD, "s")
        _crash(backend, "s")
        with sync.transaction(backend) as tx:
            assert tx.read("s/replace") == b"old"
        assert _files(backend, "s") == _OLD

    def test_a_dead_transaction_has_one_heir_and_one_verdict(self, backend: Backend) -> None:
        _fill(backend, _OLD, "s")
        _crash(backend, "s")
        [dead] = backend.claimants()
        heir = backend.adopt(dead.id)
        assert heir is not None
        with contextlib.closing(heir):
            assert backend.adopt(dead.id) is None
            assert len(backend.journal(dead.id).records) == 2
            assert heir.decide(0, Verdict.ABORT) is Verdict.ABORT

    @pytest.mark.parametrize("for_good", [False, True], ids=["once", "for-good"])
    @pytest.mark.parametrize("after", [False, True], ids=["before", "after"])
    def test_each_call_fails(self, backend: Backend, after: bool, for_good: bool) -> None:
        """The failure sweep. What the caller is told is true, also after recovery."""
        outcomes, tried = set(), 0
        for n in self.sweep():
            tried += 1
            fault, home = Fault(n, after=after, for_good=for_good), f"s{n}"
            _fill(backend, _OLD, home)
            try:
                with sync.transaction(FaultyBackend(backend, fault)) as tx:
                    _change(tx, home)
                outcome, allowed = "new", [_NEW]
            except so.StorageError:
                outcome, allowed = "old", [_OLD]
            except so.RecoveryRequiredError as error:
                assert for_good, f"one failure of {fault.fired} defeated the retries"
                outcome = "stuck"
                allowed = [_OLD, _NEW] if isinstance(error, so.InDoubtError) else [_OLD]
            assert outcome == "stuck" or _files(backend, home) in allowed, fault.fired
            if backend.claimants():
                _recover(backend)
            assert _files(backend, home) in allowed, fault.fired
            outcomes.add(outcome)
            if not fault.fired:
                break
        expected = {"old", "new", "stuck"} if for_good else {"old", "new"}
        assert outcomes == expected if tried > n else outcomes <= expected

    def test_links_and_empty_directories(self, backend: Backend) -> None:
        _require(backend, "links")
        _fill(backend, {"file": b"old", "folder/x": b"x"})
        with sync.open_store(backend) as store:
            with store.transaction(undoable=True) as tx:
                tx.symlink("file", "folder/x")
                tx.symlink("link", "folder")
                tx.mkdir("empty")
            found = backend.inspect(["file", "link/x"], digest=True)
            assert (found["file"].link, found["link/x"].behind) == ("folder/x", "link")
            assert (backend.open("file"), backend.scan("")["link"]) == (Kind.LINK, Kind.LINK)
            assert ("empty" in backend.scan("")) == backend.capabilities.directories
            store.undo(tx.id)
        assert _files(backend) == {"file": b"old", "folder/x": b"x"}
        assert backend.scan("").keys() == {"file", "folder", "folder/x"}

    def test_each_call_of_recovery_fails(self, backend: Backend) -> None:
        """Each recoverer takes over from the last, and gets one call further."""
        _fill(backend, _OLD, "s")
        _crash(backend, "s")
        for n in self.sweep():
            faulty = FaultyBackend(backend, Fault(n, after=True, for_good=True))
            failures = so.StorageError, so.RecoveryRequiredError
            with contextlib.suppress(*failures), sync.open_store(faulty) as store:
                store.recover()
            if not backend.claimants():
                break
        assert n > 10
        assert _files(backend, "s") == _OLD


def _change(tx: sync.Transaction, home: str) -> None:
    tx.write(f"{home}/replace", tx.read(f"{home}/replace") + b"er")
    tx.append(f"{home}/log", b"2")
    tx.move(f"{home}/move", f"{home}/new/moved")
    tx.delete(f"{home}/folder", recursive=True)
    tx.delete(f"{home}/file")
    tx.write(f"{home}/file/child", b"c")
    tx.publish()
    tx.write(f"{home}/replace", b"newest")
    tx.append(f"{home}/log", b"3")
    tx.publish()


def _crash(backend: Backend, home: str) -> None:
    faulty = FaultyBackend(backend)
    with pytest.raises(so.RollbackError), sync.transaction(faulty) as tx:
        _change(tx, home)
        faulty.hook = Fault(for_good=True)
        tx.rollback()


def _recover(backend: Backend) -> None:
    with sync.open_store(backend) as store:
        report = store.recover()
        assert (report.unresolved, report.kept, store.pending()) == ((), (), [])


def _fill(backend: Backend, files: Mapping[str, bytes], home: str = ".") -> None:
    with sync.transaction(backend) as tx:
        for name, data in files.items():
            tx.write(f"{home}/{name}", data)


def _files(backend: Backend, home: str = "") -> dict[str, bytes]:
    found = {}
    for path, kind in backend.scan(home).items():
        if kind is Kind.FILE:
            file = backend.open(path)
            assert not isinstance(file, Kind), f"{path!r} is listed, and cannot be opened"
            with file:
                found[path.removeprefix(f"{home}/")] = file.read()
    return found


def _intrude(backend: Backend, path: str) -> None:
    """Write as another program would: without a claim."""
    before = backend.inspect([path], digest=True)[path]
    operation = Operation(
        action=Action.CREATE if before == MISSING else Action.REPLACE,
        path=path,
        slot=0,
        before=before,
        after=Entry(kind=Kind.FILE, size=6, sha256=_sha256(b"theirs")),
    )
    with contextlib.closing(backend.begin(new_id())) as session:
        batch = session.prepare([Staging(operation=operation, data=b"theirs")], no_tick)
        session.log(b"{}")
        session.publish(batch, no_tick)
        session.decide(0, Verdict.COMMIT)
        session.finish(batch, committed=True)


def _before(call: str, work: Callable[[], None]) -> Callable[..., Any]:
    def hook(name: str, _: object, proceed: Callable[[], Any]) -> Any:
        if name == call:
            work()
        return proceed()

    return hook


def _require(backend: Backend, capability: str) -> None:
    if not getattr(backend.capabilities, capability):
        pytest.skip(f"the backend does not report {capability}")


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _digests(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: _sha256(data) for name, data in files.items()}
