"""A section and its link in LangGraph's SQLite checkpointer, by the guide's own example."""

import asyncio
import contextlib
import itertools
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from deepagents.backends import CompositeBackend, StateBackend
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.sqlite import SqliteSaver

import saga_overlay as so
from saga_overlay import sync
from saga_overlay._runtime import relay
from saga_overlay.deepagents import SagaBackend, format_section, offload
from saga_overlay_backends.fsspec._drivers.s3 import S3
from tests.deepagents.support import LEASE, backend_on, store_on
from tests.deepagents.test_archives import SECTION as STOCK_SECTION
from tests.support.faults import raising
from tests.support.processes import die, killed_at_write, start, was_killed
from tests.support.storages import make_storage
from tests.support.sweeps import STRIDE, points

example = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/checkpoint_link.py"))
)
ARGS = {"thread": "7", "path": example.ARCHIVE}
BEFORE, SECTION = b"## first\r\n\xff", b"## second\n"


class Case:
    """An archive that has one section, and a database that has no link to a second."""

    def __init__(self, kind, folder):
        folder.mkdir()
        self.place, self.database = make_storage(kind, folder), str(folder / "checkpoints.db")
        self.place.fill({example.ARCHIVE: BEFORE})

    @contextlib.contextmanager
    def opened(self, link=example.LINK):
        with SqliteSaver.from_conn_string(self.database) as saver:
            with store_on(self.place, lease=LEASE) as store:
                store.register(link, deps=(graph := example.build_graph(saver)))
                yield store, graph

    def offload(self, link=example.LINK, trace=None):
        with self.opened(link) as (store, graph):
            graph.checkpointer.setup()
            graph.checkpointer.conn.set_trace_callback(trace)
            return offload(store, example.ARCHIVE, SECTION, link=link, args=ARGS)

    def recovered(self):
        """How many sections were added, each of which has its link."""
        with self.opened() as (store, graph):
            assert store.recover().unresolved == ()
            count = len(example.links(graph, "7"))
        assert self.place.files() == {example.ARCHIVE: BEFORE + SECTION * count}
        return count


def linking(action, landed=example.is_linked):
    return so.Step(example.LINK.name, action, landed=landed)


def test_the_example(tmp_path, capsys):
    for _ in range(2):
        asyncio.run(example.main(tmp_path))
    assert capsys.readouterr().out == "sections: 1, links: 1\nsections: 2, links: 2\n"


@pytest.mark.slow
def test_killed_at_each_write_on_disk(tmp_path, calls):
    counts = []
    for n in itertools.count():
        case = Case("local", tmp_path / str(n))
        killed = killed_at_write(calls, n, case.offload)
        counts.append(case.recovered())
        if not killed:
            break
    assert counts == sorted(counts) and counts.count(0) > 3 and counts.count(1) > 1


def test_killed_at_each_statement_of_the_link(tmp_path):
    counts = []
    for n in itertools.count():
        case, counter = Case("local", tmp_path / str(n)), itertools.count()

        def trace(_=None, n=n, counter=counter):
            if next(counter) == n:
                die()

        link = linking(lambda context: [trace(), example.link(context), trace()])
        killed = was_killed(start(lambda: case.offload(link, trace)))  # noqa: B023
        assert case.place.files() == {example.ARCHIVE: BEFORE + SECTION}
        counts.append(case.recovered())
        if not killed:
            break
    assert counts == sorted(counts) and counts.count(0) > 2 and counts.count(1) > 1


@pytest.mark.slow
def test_killed_at_each_write_in_a_bucket(tmp_path):
    def child(case, n):
        counter = itertools.count()

        def counted(method):
            return lambda *args: die() if next(counter) == n else method(*args)

        with case.opened() as (store, _):
            for name in ("put", "copy", "delete", "delete_all"):
                setattr(S3, name, counted(getattr(S3, name)))
            link = example.LINK
            object.__setattr__(link, "action", counted(link.action))
            offload(store, example.ARCHIVE, SECTION, link=link, args=ARGS)

    cases = []
    for n in points():
        cases.append(Case("seaweedfs", tmp_path / str(n)))
        if not was_killed(start(lambda: child(cases[-1], n))):  # noqa: B023
            break
    with ThreadPoolExecutor(8) as pool:  # Each waits for two leases.
        counts = list(pool.map(Case.recovered, cases))
    assert counts.count(0) >= 6 // STRIDE and counts.count(1) > 3 // STRIDE


@pytest.mark.parametrize("lands", [False, True])
def test_a_link_that_times_out(lands, tmp_path):
    def action(context):
        if lands:
            example.link(context)
        raise TimeoutError

    case = Case("local", tmp_path / "case")
    with contextlib.nullcontext() if lands else pytest.raises(TimeoutError):
        case.offload(linking(action))
    assert case.place.files() == {example.ARCHIVE: BEFORE + SECTION * lands}
    assert case.recovered() == lands


def test_a_backend_on_the_same_store_settles_a_link_in_doubt(tmp_path):
    case = Case("local", tmp_path / "case")
    with pytest.raises(so.InDoubtError):
        case.offload(linking(raising(TimeoutError()), raising(TimeoutError())))
    with SagaBackend(case.place.root) as unaware, pytest.raises(so.RecoveryRequiredError):
        unaware.read(example.ARCHIVE)
    with case.opened() as (store, _), SagaBackend(store) as backend:
        assert backend.download_files([example.ARCHIVE])[0].content == BEFORE


def test_bad_input_changes_nothing(disk):
    good = so.Step("link", lambda context: context.args, landed=lambda _: True)
    with sync.open_store(disk.root) as store:
        for where, path, section, link, args in [
            (disk.root, "a", "text", good, None),
            (store, "../a", "text", good, None),
            (store, "a", Path("text"), good, None),
            (store, "a", "text", print, None),
            (store, "a", "text", so.Step("unasked", print), None),
            (store, "a", "text", good, {"not JSON"}),
        ]:
            with pytest.raises(so.InvalidInputError):
                offload(where, path, section, link=link, args=args)
        assert disk.files() == {}
        assert offload(store, "/a", "text", link=good, args=[1]) == [1]
    assert disk.files() == {"a": b"text"}


def test_one_archive_in_doubt_does_not_fail_a_listing_or_a_search(tmp_path):
    case = Case("local", tmp_path / "case")
    case.place.fill({example.ARCHIVE: b"## first\n", "conversation_history/8.md": b"## other\n"})
    with pytest.raises(so.InDoubtError):
        case.offload(linking(raising(TimeoutError()), raising(TimeoutError())))
    with SagaBackend(case.place.root) as backend:
        assert [e["size"] for e in backend.ls("/conversation_history").entries] == [9, 9]
        found = backend.grep("## ", "/conversation_history")
    assert [m["text"] for m in found.matches] == ["## other", "## first"] and not found.error


@pytest.mark.asyncio
async def test_through_the_agents_backend(place):
    loop, calls, journals = asyncio.get_running_loop(), [], []

    async def action(context):
        calls.append((asyncio.get_running_loop(), context.deps))
        if hasattr(place, "root"):
            journals.extend(path.read_bytes() for path in place.root.glob(".saga/*.journal"))
        raise TimeoutError

    async def landed(context):
        calls.append((asyncio.get_running_loop(), context.deps))
        return True

    link, section = so.Step("link", action, landed=landed), format_section([HumanMessage("<hi>")])
    async with backend_on(place) as saga:
        routed = CompositeBackend(StateBackend(), {"/history/": saga})
        with contextlib.suppress(KeyError):
            async with saga.transaction():
                await offload(routed, "/history/7.md", section, link=link, deps="secret")
                raise KeyError
        await offload(routed, "history/7.md", "more", link=link)
        assert (await routed.adownload_files(["/history/7.md"]))[0].content.endswith(b"\n\nmore")
        with pytest.raises(so.InvalidInputError, match="must be in a SagaBackend"):
            offload(routed, "/elsewhere.md", section, link=link)
    assert calls == [(loop, "secret")] * 2 + [(loop, None)] * 2
    assert b"secret" not in b"".join(journals)
    assert STOCK_SECTION.findall(place.files()["7.md"]) == [b"&lt;hi&gt;"]


@pytest.mark.asyncio
@pytest.mark.parametrize("way", ["store", "steps", "blocked"])
async def test_a_recovery_asks_landed_on_the_loop_that_registered_it(tmp_path, way, monkeypatch):
    async def landed(_):
        loops.append(asyncio.get_running_loop())
        return True

    case, loops = Case("local", tmp_path / "case"), []
    with pytest.raises(so.InDoubtError):
        case.offload(linking(raising(TimeoutError()), raising(TimeoutError())))
    async with so.open_store(case.place.root) as store:
        store.register(link := linking(print, landed))
        backend = (
            SagaBackend(case.place.root, steps=[link]) if way == "steps" else SagaBackend(store)
        )
        async with backend:
            if way == "blocked":
                monkeypatch.setattr(relay, "PATIENCE", 0.05)
                (found,) = backend.download_files([example.ARCHIVE])
            else:
                (found,) = await backend.adownload_files([example.ARCHIVE])
    assert found.content == BEFORE + SECTION
    assert [loop is asyncio.get_running_loop() for loop in loops] == [way != "blocked"]
