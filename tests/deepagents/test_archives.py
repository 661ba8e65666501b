"""Each way in which the stock archive loses history, on disk and on S3."""

import asyncio
import contextlib
import itertools
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from deepagents.backends import CompositeBackend, FilesystemBackend, StateBackend
from deepagents.middleware import summarization as stock
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver

import saga_overlay as so
from saga_overlay._recovery import branch_resolver
from saga_overlay.deepagents import SagaBackend, SummarizationMiddleware, offload
from saga_overlay.testing import Fault, FaultyBackend
from saga_overlay_backends.fsspec._drivers.s3 import S3
from saga_overlay_backends.local import LocalBackend
from saga_overlay_backends.memory import MemoryBackend
from tests.deepagents.support import LEASE, THREAD, Scripted, agent, backend_on, run, store_on
from tests.services.proxy import Answer
from tests.support.faults import fail
from tests.support.mounts import lacking
from tests.support.processes import start, was_killed
from tests.support.rules import about
from tests.support.storages import Bucket, make_storage
from tests.support.sweeps import STRIDE

ARCHIVE = "conversation_history/s.md"
SECTION = re.compile(rb'## Summarized at \S+\n\n<message type="human">([^<]*)</message>\n\n')
EAGER = {"trigger": ("messages", 3), "keep": ("messages", 1)}


def archiver(backend):
    middleware = SummarizationMiddleware(Scripted(), backend)
    return lambda text: middleware._offload_to_backend(backend, [HumanMessage(text)], "s")


def sections(place, before=b""):
    """The text of each, in an archive that has nothing else."""
    data = place.files()[ARCHIVE]
    assert SECTION.sub(b"", data) == before and data.startswith(before)
    return [text.decode() for text in SECTION.findall(data)]


def test_twenty_concurrent_offloads_to_a_new_archive(place):
    """From two backends, as from two processes, and from tasks and threads."""
    texts = [f"section {n}" for n in range(20)]

    async def race(one, other):
        middleware = SummarizationMiddleware(Scripted(), one)
        return await asyncio.gather(
            *(middleware._aoffload_to_backend(one, [HumanMessage(t)], "s") for t in texts[:10]),
            *(asyncio.to_thread(archiver(other), text) for text in texts[10:]),
        )

    with backend_on(place) as one, backend_on(place) as other:
        assert asyncio.run(race(one, other)) == [f"/{ARCHIVE}"] * 20
    assert sorted(sections(place)) == sorted(texts)


def test_a_failed_link_does_not_erase_the_next_append(place):
    waiting = threading.Event()

    def on_event(event):
        if event.phase is so.Phase.WAITING:
            waiting.set()

    with backend_on(place, on_event=on_event) as backend, ThreadPoolExecutor() as pool:
        archiver(backend)("before")

        def link(_):
            assert place.files()[ARCHIVE].endswith(b"A")
            pool.submit(archiver(backend), "B")
            assert waiting.wait(30)
            raise ConnectionError

        with store_on(place) as store, pytest.raises(ConnectionError):
            offload(store, ARCHIVE, "A", link=so.Step("link", link, landed=lambda _: False))
    assert sections(place) == ["before", "B"]


def test_a_failed_turn_erases_no_append(place):
    with backend_on(place) as backend, backend_on(place) as other:
        with pytest.raises(KeyError), backend.transaction():
            archiver(backend)("A")
            archiver(other)("B")
            raise KeyError
    assert sections(place) == ["A", "B"]


@pytest.mark.parametrize(("kind", "runs"), [("local", 12), ("seaweedfs", 6)])
def test_killed_in_an_append_loop(kind, runs, tmp_path):
    before = b"history\r\n\xff" * 1000

    def kill(place):
        place.fill({ARCHIVE: before})
        reader, writer = os.pipe()

        def loop():
            archive = archiver(backend_on(place, lease=LEASE))
            for n in itertools.count():
                archive(str(n))
                os.write(writer, b".")

        pid = start(loop)
        os.close(writer)
        with open(reader, "rb") as acknowledgements:
            acknowledgements.read(1)
            time.sleep(random.uniform(0, 0.1))
            os.kill(pid, signal.SIGKILL)
            assert was_killed(pid)
            return place, 1 + len(acknowledgements.read())

    def restart(place, acknowledged):
        with backend_on(place, lease=LEASE) as backend:
            archiver(backend)("restarted")
        *found, last = sections(place, before)
        assert found == [str(n) for n in range(len(found))] and last == "restarted"
        assert len(found) - acknowledged in (0, 1)

    folders = [tmp_path / str(n) for n in range(max(runs // STRIDE, 1))]
    killed = [kill(make_storage(kind, folder.mkdir() or folder)) for folder in folders]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda case: restart(*case), killed))


def test_each_read_error_on_disk(disk, calls):
    disk.fill({ARCHIVE: b"history"})
    acknowledged, failures = [], 0
    with backend_on(disk) as backend:
        for n in itertools.count():
            counter = itertools.count()

            def hook(name, args, proceed, n=n, counter=counter):
                reads = name in ("open", "stat", "fstat", "read", "pread", "listdir")
                return fail() if reads and next(counter) == n else proceed()

            try:
                with calls.hooked(hook):
                    archiver(backend)(str(n))
                acknowledged.append(str(n))
            except so.StorageError:
                failures += 1
            if next(counter) <= n:
                break
    assert failures > 3 and sections(disk, b"history") == acknowledged


@pytest.mark.parametrize("status", [503, 403])
def test_a_read_error_in_a_bucket(status, bucket, proxy):
    bucket.fill({ARCHIVE: b"history"})
    refused = []

    def rule(request):
        reads = request.method in ("GET", "HEAD") and about(request, ARCHIVE)
        if reads and "list-type" not in request.target and not (refused and status == 503):
            refused.append(request)
            return Answer(status)
        return None

    with backend_on(bucket, proxy) as backend:
        proxy.rule = rule
        with pytest.raises(so.StorageError) if status == 403 else contextlib.nullcontext():
            archiver(backend)("one")
        proxy.rule = None
        archiver(backend)("two")
    assert refused and sections(bucket, b"history") == ["one", "two"][status == 403 :]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_an_append_does_not_move_the_archive(place, monkeypatch):
    """What it costs in time is for the benchmark. This counts the bytes."""
    before = b"x" * (10 << 20)
    place.fill({ARCHIVE: before})

    def moved():
        """By this process, through files and sockets."""
        with open("/proc/self/io") as counters:
            return sum(int(line.split()[1]) for line in counters if line[1:5] == "char")

    with backend_on(place) as backend:
        archive, traffic = archiver(backend), []
        if isinstance(place, Bucket):

            def get(*args, real=S3.get):
                found = real(*args)
                traffic.append(len(found[1]) if found else 0)
                return found

            monkeypatch.setattr(S3, "get", get)
        archive("first")
        start = moved()
        archive("second")
        assert moved() - start < 1 << 20 and sum(traffic) < 3 << 20
    assert sections(place, before) == ["first", "second"]


def converse(backend, middleware, how):
    graph = agent(backend, [], middleware=[middleware], checkpointer=InMemorySaver())
    for text in ["one", "two <&>", "three"]:
        run(graph, how, {"messages": [HumanMessage(text)]})
    return graph


def test_an_agent_gets_the_stock_file_and_format(how, disk, tmp_path, monkeypatch):
    def archive(root):
        (path,) = (root / "conversation_history").iterdir()
        assert re.fullmatch("session_[0-9a-f]{32}.md", path.name)
        return re.sub("Summarized at .*", "", path.read_text())

    theirs = FilesystemBackend(tmp_path / "stock")
    converse(theirs, stock.SummarizationMiddleware(Scripted(), backend=theirs, **EAGER), how)
    with SagaBackend(disk.root, on_event=(events := []).append) as ours:
        converse(ours, SummarizationMiddleware(Scripted(), ours, **EAGER), how)
    assert archive(disk.root) == archive(tmp_path / "stock")
    assert [c.kind for e in events if e.commit for c in e.commit.changes] == ["add", "append"]


def test_it_has_the_defaults_of_the_one_that_it_replaces(disk):
    with SagaBackend(disk.root) as backend:
        ours = SummarizationMiddleware(Scripted(), backend=backend)
        theirs = stock.create_summarization_middleware(Scripted(), backend)
    assert ours.name == theirs.name
    assert ours._truncate_args_trigger == theirs._truncate_args_trigger
    for setting in ("trigger", "keep", "trim_tokens_to_summarize"):
        assert getattr(ours._lc_helper, setting) == getattr(theirs._lc_helper, setting)


def test_what_could_not_be_archived_is_not_summarized_away(how, disk):
    faulty = FaultyBackend(LocalBackend(disk.root), Fault(call="publish"))
    with contextlib.closing(faulty), SagaBackend(faulty) as backend:
        middleware = SummarizationMiddleware(Scripted(), backend, **EAGER)
        graph = agent(backend, [], middleware=[middleware], checkpointer=InMemorySaver())
        run(graph, how, {"messages": [HumanMessage("precious")]})
        with pytest.raises(so.StorageError):
            run(graph, how, {"messages": [HumanMessage("two")]})
        assert disk.files() == {} and graph.get_state(THREAD).next
        run(graph, how, None)
    assert [data.count(b"precious") for data in disk.files().values()] == [1]


def test_a_need_for_recovery_gets_past_the_upload_of_an_image(how, monkeypatch):
    """deepagents catches whatever that raises."""
    published = []

    def hook(name, args, proceed):
        result = fail() if name == "revert" else proceed()
        if name == "publish" and not published:
            published.append(name)
            fail()
        return result

    monkeypatch.setattr(branch_resolver, "PAUSES", (0, 0, 0))
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    memory = MemoryBackend({"conversation_history/media/other.png": b""})
    with SagaBackend(FaultyBackend(memory, hook)) as backend:
        middleware = SummarizationMiddleware(Scripted(), backend, **EAGER)
        graph = agent(backend, [], middleware=[middleware])
        messages = [HumanMessage([image]), AIMessage("seen"), HumanMessage("next")]
        with pytest.raises(so.RollbackError), pytest.warns(UserWarning, match="media"):
            run(graph, how, {"messages": messages})


def test_a_lone_surrogate_is_escaped(disk):
    with backend_on(disk) as backend:
        archiver(backend)("a\ud800b")
    assert sections(disk) == ["a\\ud800b"]


def test_the_archive_is_found_through_routes(disk):
    with SagaBackend(disk.root) as saga:
        routed = CompositeBackend(StateBackend(), {"/keep/": saga}, artifacts_root="/keep/old")
        assert archiver(routed)("text") == f"/keep/old/{ARCHIVE}"
        assert list(disk.files()) == [f"old/{ARCHIVE}"]
        with pytest.raises(so.InvalidInputError, match="must be in a SagaBackend"):
            archiver(CompositeBackend(StateBackend(), {"/keep/": saga}))


def test_the_stock_summarizer_cannot_write_over_history(disk, monkeypatch):
    """A declared subagent has it, and so has the stock ``compact_conversation`` tool."""
    with backend_on(disk) as backend:
        theirs = stock.create_summarization_middleware(Scripted(), backend)
        for text in ["one", "two"]:
            assert theirs._offload_to_backend(backend, [HumanMessage(text)], "s")
        monkeypatch.setattr(backend, "download_files", lambda _: fail())
        assert theirs._offload_to_backend(backend, [HumanMessage("three")], "s") is None
        assert sections(disk) == ["one", "two"]
        longer = disk.files()[ARCHIVE].decode() + "more"
        assert backend.write(ARCHIVE, longer).error is backend.write(ARCHIVE, "").error is None


def test_artifacts_do_not_show_in_git_status(disk):
    def git(*words):
        command = ["git", "-c", "core.excludesFile=", *words]
        return subprocess.run(command, cwd=disk.root, check=True, capture_output=True).stdout

    if shutil.which("git") is None:
        lacking("git")
    git("init")
    with backend_on(disk) as backend:
        archiver(backend)("text")
        for path in ("large_tool_results/r", f"blobs/{'0' * 64}", "blobs/mine.txt"):
            assert backend.write(path, "text").error is None
    assert git("status", "--porcelain", "--untracked-files=all") == b"?? blobs/mine.txt\n"
