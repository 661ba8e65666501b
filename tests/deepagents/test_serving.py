"""An agent reads only what is committed, and within a turn one version of what is read-only."""

import contextlib
import threading

import pytest
from deepagents.backends import CompositeBackend

from saga_overlay import sync
from saga_overlay._agents import grep
from saga_overlay._history import pinned
from saga_overlay.deepagents import SagaBackend
from saga_overlay.testing import FaultyBackend
from saga_overlay_backends.local import LocalBackend
from tests.deepagents.support import LEASE, SKILL, agent, backend_on, run, store_on
from tests.support.processes import die, start, was_killed
from tests.support.storages import Bucket

V1 = {"s/a": b"v1 a", "s/log": b"v1 log", "s/gone/b": b"v1 b", "s/moves": b"v1 file"}


def deploy(tx, root="s/"):
    tx.write(f"{root}a", "v2 a, longer")
    tx.append(f"{root}log", " v2")
    tx.delete(f"{root}gone", recursive=True)
    tx.write(f"{root}new/c", "v2 c")
    tx.move(f"{root}moves", f"{root}moved")


def below(place, folder, opener=SagaBackend, **options):
    if isinstance(place, Bucket):
        return opener(f"{place.url}/{folder}", storage_options=place.options, **options)
    return opener(place.root / folder, **options)


def shown(backend, top="/s/"):
    """By every tool, which must all agree."""
    sizes = {found["path"]: found["size"] for found in backend.glob("**/*", top).matches}
    files = {each.path: each.content for each in backend.download_files(list(sizes))}
    found = backend.grep("v", top)
    assert found.error is None and sizes == {path: len(data) for path, data in files.items()}
    assert {match["path"]: match["text"].encode() for match in found.matches} == files
    files = {path.removeprefix(top): data for path, data in files.items()}
    names = {entry["path"].removeprefix(top) for entry in backend.ls(top).entries}
    assert names == {"".join(path.partition("/")[:2]) for path in files}
    for path in ("a", "new/c", "moved"):
        assert (backend.read(top + path).error is None) == (path in files)
    return {f"s/{path}": data for path, data in files.items()}


@pytest.mark.parametrize("reader", ["writable", "read-only", "subfolder", "draft"])
@pytest.mark.variants(quick=None, slow=2)
def test_a_published_change_does_not_show_before_its_commit(place, reader):
    place.fill(V1)
    with contextlib.ExitStack() as stack:
        store, top = stack.enter_context(store_on(place, lease=2)), "/s/"
        if reader == "subfolder":
            backend, top = below(place, "s", read_only=True), "/"
        elif reader == "draft":
            backend = SagaBackend(store.draft("d"))
        else:
            backend = backend_on(place, read_only=reader == "read-only")
        stack.enter_context(backend)
        with store.transaction() as tx:
            deploy(tx)
            tx.publish()
            assert place.files() != V1 and shown(backend, top) == V1
        assert shown(backend, top) == place.files() != V1


@pytest.mark.parametrize("nested", [False, True])
def test_nor_does_one_that_crashed(place, nested):
    def child():
        with below(place, "s" * nested, sync.transaction, lease=LEASE) as tx:
            deploy(tx, "" if nested else "s/")
            tx.publish()
            die()

    place.fill(V1)
    assert was_killed(start(child))
    mixed = place.files()
    with backend_on(place, read_only=True) as backend:
        assert shown(backend) == V1 != mixed == place.files()
        with backend.transaction():
            assert shown(backend) == V1


@pytest.mark.parametrize("call", ["open", "scan", "inspect"])
def test_nor_one_that_is_published_and_rolled_back_within_a_call(disk, call):
    def hook(name, args, proceed):
        if name != call or not (left and left.pop(0)):
            return proceed()
        with sync.transaction(disk.root, durable=False) as tx:
            deploy(tx)
            tx.publish()
            try:
                return proceed()
            finally:
                tx.rollback()

    disk.fill(V1)
    left = []
    with (
        contextlib.closing(FaultyBackend(LocalBackend(disk.root), hook)) as faulty,
        SagaBackend(faulty, read_only=True, follow_links=False) as backend,
    ):
        for skipped in range(3):
            for times in (1, 2):
                left = [False] * skipped + [True] * times
                if call == "open":
                    assert backend.download_files(["/s/a"])[0].content == b"v1 a"
                else:
                    sizes = {e["path"]: e["size"] for e in backend.glob("**/*", "/s").matches}
                    assert sizes == {f"/{path}": len(data) for path, data in V1.items()}
                assert skipped or not left


@pytest.mark.slow
@pytest.mark.variants(slow=1)
def test_a_reader_beside_a_writer_that_keeps_rolling_back(place):
    def write():
        with store_on(place) as store:
            while not done.is_set():
                with store.transaction() as tx:
                    tx.write("s/a", "never"), tx.append("s/log", "never")
                    tx.publish()
                    tx.rollback()
                store.run(lambda tx: tx.write("s/count", str(len(rounds))))
                rounds.append(None)

    place.fill(V1)
    done, rounds, writer = threading.Event(), [], threading.Thread(target=write)
    with backend_on(place, read_only=True) as backend:
        writer.start()
        try:
            while writer.is_alive() and len(rounds) < (8 if isinstance(place, Bucket) else 100):
                found = backend.grep("never")
                assert (found.matches, found.error) == ([], None)
                assert backend.download_files(["/s/log"])[0].content == b"v1 log"
        finally:
            done.set()
            writer.join()
    assert len(rounds) >= 8


def test_within_a_turn_a_read_only_backend_shows_one_version(place, tmp_path):
    place.fill(V1)
    with SagaBackend(tmp_path / "own") as own, below(place, "s", read_only=True) as skills:
        with own.transaction():
            assert skills.read("/a").error is None
            with store_on(place) as store:
                store.run(deploy)
            assert shown(skills, "/") == V1
        with own.transaction():
            assert shown(skills, "/") == place.files() != V1


def test_within_a_turn_a_read_only_directory_still_counts_as_local(disk, monkeypatch):
    monkeypatch.setattr(grep, "_REMOTE_BYTES", 4)
    disk.fill({"large": b"v1 large"})
    (disk.root / "absolute").symlink_to(disk.root / "large")
    with backend_on(disk, read_only=True) as backend, backend.transaction():
        backend.ls("/")
        (disk.root / "large").write_bytes(b"v2")
        [linked] = backend.download_files(["absolute"])
        found = {match["path"]: match["text"] for match in backend.grep("v1", "/").matches}
    assert (linked.content, found.get("/large")) == (b"v1 large", "v1 large")


def test_past_what_it_holds_it_refuses_a_file_that_has_changed(disk, monkeypatch):
    monkeypatch.setattr(pinned, "_BYTES", 4)
    disk.fill({"small": b"1", "large": b"12345", "same": b"12345"})
    (disk.root / "link").symlink_to("small")
    with backend_on(disk, read_only=True) as backend, backend.transaction():
        backend.ls("/")
        disk.fill({"small": b"2", "large": b"54321"})
        assert [r.content for r in backend.download_files(["link", "same"])] == [b"1", b"12345"]
        assert "changed since this turn" in backend.read("/large").error


def test_a_subfolder_of_a_bucket_serves_skills(bucket, disk):
    with bucket.open() as store:
        store.run(lambda tx: tx.write("team/skills/review/SKILL.md", SKILL))
    prompts = []
    with backend_on(disk) as own, below(bucket, "team/skills", read_only=True) as skills:
        script = [lambda messages: prompts.append(messages[0].text)]
        graph = agent(CompositeBackend(own, {"/skills/": skills}), script, skills=["/skills/"])
        run(graph, "ainvoke", turn=own.transaction())
    assert "Reviews a diff with care" in prompts[0]
