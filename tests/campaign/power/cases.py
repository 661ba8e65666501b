"""What is going on when the power is cut, and what must hold after the recovery.

Each case works on the store ``top/store``, and some on ``top/mirror`` too.
``top`` is all that a cut applies to.
"""

# ruff: noqa: RUF012

import contextlib
import copy
import errno
import os
import shutil
import stat
from pathlib import Path

import anyio
import pytest

import saga_overlay as so
from saga_overlay_backends.local import _system
from tests.support.faults import fail, raising
from tests.support.processes import crash
from tests.support.trees import Disk, exactly, fill, plant

OLD = {"a": b"old a", "gone/b": b"old b", "log": b"1\n", "sub/c": b"old c", "sub/m": b"moving"}
NEW = {"a": b"new a", "d/e/new": b"new", "log": b"1\n2\n", "sub/c": b"new c", "moved": b"moving"}
MODES = {"a": 0o750, "gone": 0o700, "sub/m": 0o600, "moved": 0o600}
MANY = {f"many/{n:02}": b"old %d" % n for n in range(16)}


class World:
    """What a cut leaves alone: the effects of steps, and what the caller has been told."""

    def __init__(self, facts=()):
        self.facts = set(facts)
        #: Called wherever the power could go.
        self.on_cut = lambda: None
        self.book = so.Step(
            "book", lambda _: self.note("booked"), compensate=lambda _: self.forget("booked")
        )
        self.send = so.Step("send", lambda _: self.note("sent"), landed=self._was_sent)
        self.jam = so.Step("jam", raising(KeyError("jammed")), landed=self._was_sent)

    def __contains__(self, fact):
        return fact in self.facts

    def note(self, fact):
        self.facts.add(fact)
        self.on_cut()

    def forget(self, fact):
        self.facts.discard(fact)
        self.on_cut()

    def outsider_writes(self, path, data, mode="wb"):
        """Durably, and with no cut half way."""
        on_cut, self.on_cut, is_new = self.on_cut, lambda: None, not path.exists()
        with path.open(mode, buffering=0) as file:
            file.write(data)
            _system.flush(file.fileno())
        if is_new:
            _system.flush(directory := os.open(path.parent, os.O_RDONLY))
            os.close(directory)
        self.on_cut = on_cut
        self.note(f"edited {path.name}")

    def open(self, top):
        return so.open_store(top / "store", steps=[self.book, self.send, self.jam])

    def _was_sent(self, _):
        return "sent" in self


def tree(files):
    """What :func:`exactly` gives for these files."""
    folders = {str(parent) for name in files for parent in Path(name).parents[:-1]}
    return {name: (stat.S_IFDIR | MODES.get(name, 0o755), None) for name in folders} | {
        name: (stat.S_IFLNK | 0o777, data.encode())
        if isinstance(data, str)
        else (stat.S_IFREG | MODES.get(name, 0o644), data)
        for name, data in files.items()
    }


def kept(top):
    return [data for _, data in exactly(top / "store/.saga/kept").values() if data is not None]


class Commit:
    """Every kind of operation, in one batch."""

    old, new = OLD, NEW
    undoable = False
    #: The file system has the flags of ``renameat2``.
    exchanges = True
    #: A cut can leave half of a rename.
    tears = False
    resolve = None

    async def prepare(self, top):
        root = plant(top / "store", self.old)
        for name, (mode, _) in tree(self.old).items():
            if not stat.S_ISLNK(mode):
                (root / name).chmod(stat.S_IMODE(mode))
        async with so.open_store(root):
            pass

    async def act(self, top, world):
        async with world.open(top) as store:
            async with store.transaction(undoable=self.undoable) as tx:
                await self.change(tx, top, world)
            world.note("new" if tx.result else "old")

    async def change(self, tx, top, world):
        await tx.write("a", b"new a")
        await tx.write("sub/c", b"new c")
        await tx.delete("gone", recursive=True)
        await tx.write("d/e/new", b"new")
        await tx.move("sub/m", "moved")
        await tx.append("log", b"2\n")

    def before_call(self, name, args, top, world):
        """Runs before each system call of the library."""

    def trees(self, world):
        return tree(self.old), tree(self.new)

    async def recover(self, top, world):
        async with world.open(top) as store:
            report = await store.recover(resolve=self.resolve)
            assert not report.unresolved, report.unresolved[0].recovery
            assert await store.pending() == []
        self.judge(top, world)

    def judge(self, top, world):
        found, (old, new) = exactly(top / "store"), self.trees(world)
        assert found in (old, new), "the files are torn"
        state, other = ("old", "new") if found == old else ("new", "old")
        assert other not in world, f"the caller was told that the files are {other}"
        world.note(state)

    async def inspect(self, top, world):
        """All else that must hold after the recovery. It may change the store."""
        state = top / "store/.saga"
        # A torn rename can leave a second name, and a coarse clock needs a mark.
        names = {
            n for n in os.listdir(state) if not n.startswith((".gitignore", "clock-", "mark-"))
        }
        assert names <= {"endings", "history", "kept", "private", "recovery"}
        assert (state / ".gitignore").read_bytes() == b"*\n"
        assert self.resolve or not kept(top)
        if self.undoable:
            async with world.open(top) as store:
                history = await store.history()
                assert len(history) == ("new" in world)
                for commit in history:
                    await store.undo(commit.id)
            assert exactly(top / "store") == tree(self.old)

    def survives(self, top, world):
        async def check():
            await self.recover(top, world)
            world.on_cut = lambda: None
            await self.inspect(top, world)

        anyio.run(check)


class RollsBack:
    async def change(self, tx, top, world):
        await super().change(tx, top, world)
        await tx.publish()
        await tx.rollback()


class Rollback(RollsBack, Commit):
    pass


class FirstAppend(Commit):
    """The store is opened for the first time, and no rename takes the journal to the disk."""

    old, new = {"sub/log": b"1\n"}, {"sub/log": b"1\n2\n"}

    async def prepare(self, top):
        fill(top / "store", self.old)

    async def change(self, tx, top, world):
        await tx.append("sub/log", b"2\n")


class Group(Commit):
    """The first task commits alone, and those that wait for it as one group."""

    old = {"log": b"-", "0": b"old", "1": b"old", "2": b"old"}
    first = old | {"log": b"-0", "0": b"new"}
    new = {"log": b"-0123"} | dict.fromkeys("0123", b"new")

    async def act(self, top, world):
        async def task(name):
            async with store.transaction() as tx:
                await tx.write(name, b"new")
                await tx.append("log", name)

        async with world.open(top) as store, anyio.create_task_group() as group:
            for name in "0123":
                group.start_soon(task, name)
        world.note("new")

    def trees(self, world):
        return tree(self.first if "first" in world else self.old), tree(self.new)

    def judge(self, top, world):
        if exactly(top / "store") == tree(self.first):
            world.note("first")
        super().judge(top, world)


class NewRoot(Commit):
    old, new = {}, {"x": b"new"}

    async def prepare(self, top):
        pass

    async def change(self, tx, top, world):
        await tx.write("x", b"new")


class Streamed(Commit):
    """Large enough to go straight to its slot."""

    old, new = {"a": b"old a", "log": b"1\n"}, {"a": b"x" * 1_100_000, "log": b"1\n" + b"y" * 9000}

    async def change(self, tx, top, world):
        async with tx.open("a", "wb") as file:
            await file.write(self.new["a"])
        await tx.append("log", self.new["log"][2:])


class Steps(Commit):
    """Two batches on the same files, around a step."""

    old = {"a": b"old a", "log": b"1\n", "back": b"doomed"}
    new = {"a": b"newest", "log": b"1\n2\n3\n", "back": b"again"}

    async def change(self, tx, top, world):
        await tx.write("a", b"newer")
        await tx.append("log", b"2\n")
        await tx.delete("back")
        await tx.step(world.book)
        await tx.write("a", b"newest")
        await tx.append("log", b"3\n")
        await tx.write("back", b"again")

    async def inspect(self, top, world):
        assert ("booked" in world) == ("new" in world)
        await super().inspect(top, world)


class StepsRollback(RollsBack, Steps):
    pass


class CommitWith(Commit):
    old, new = {"a": b"old a", "log": b"1\n"}, {"a": b"new a", "log": b"1\n2\n"}
    step = "send"

    async def change(self, tx, top, world):
        await tx.write("a", b"new a")
        await tx.append("log", b"2\n")
        await tx.commit_with(getattr(world, self.step))

    async def inspect(self, top, world):
        assert ("sent" in world) == ("new" in world)
        await super().inspect(top, world)


class CommitWithFails(CommitWith):
    step = "jam"

    async def act(self, top, world):
        with pytest.raises(KeyError):
            await super().act(top, world)
        world.note("old")


class Undoable(Commit):
    """One of the files has another name, so its backup is a copy."""

    undoable = True

    async def prepare(self, top):
        await super().prepare(top)
        os.link(top / "store/a", top / "other-name")

    async def recover(self, top, world):
        """The copy is not looked for: a recoverer makes it anew, from the slot."""
        history = top / "store/.saga/history"
        for entry in history.glob("*.json"):
            backups = Disk(history / entry.name.partition(".")[0]).files().values()
            assert {b"old b", b"old c"} <= set(backups), "the entry came first"
        await super().recover(top, world)


class Undo(Commit):
    old, new = NEW, OLD

    async def prepare(self, top):
        await Undoable().prepare(top)
        await Undoable().act(top, World())

    async def act(self, top, world):
        async with world.open(top) as store:
            await store.undo((await store.history())[0].id)
            world.note("new")

    async def inspect(self, top, world):
        await super().inspect(top, world)
        async with world.open(top) as store:
            history = await store.history()
            assert len(history) == 1 + ("new" in world)
            await store.undo(history[0].id)
        assert exactly(top / "store") == tree(NEW if "new" in world else OLD)


class Collect(Undo):
    """An entry that is still listed can still be undone."""

    async def act(self, top, world):
        async with world.open(top) as store:
            await store.gc(keep_last=0)
            world.note("collected")

    async def inspect(self, top, world):
        async with world.open(top) as store:
            for commit in await store.history():
                assert "collected" not in world
                await store.undo(commit.id)


class Many(Commit):
    """So many that the last slots are in a directory of their own."""

    old = MANY | {"z/a": b"old a", "z/log": b"1\n"}
    new = dict.fromkeys(MANY, b"new") | {"z/a": b"new a", "z/log": b"1\n2\n"}
    undoable = True

    async def change(self, tx, top, world):
        for name in MANY:
            await tx.write(name, b"new")
        await tx.write("z/a", b"new a")
        await tx.append("z/log", b"2\n")


class ManyRollback(RollsBack, Many):
    pass


class NoExchange(Commit):
    exchanges = False


class NoExchangeRollback(Rollback):
    exchanges = False


class LowerLayer(Commit):
    """overlayfs cannot rename a directory of a lower layer."""

    old, new = {"a": b"old a"}, {"a": b"new a"}

    async def prepare(self, top):
        await super().prepare(top)
        (top / "store/gone").mkdir(MODES["gone"])

    async def change(self, tx, top, world):
        await tx.delete("gone", recursive=True)
        await tx.write("a", b"new a")

    def before_call(self, name, args, top, world):
        if name == "rename" and args[0] == "gone":
            fail(errno.EXDEV)

    def trees(self, world):
        return tree(self.old) | {"gone": (stat.S_IFDIR | MODES["gone"], None)}, tree(self.new)


class Refilled(Commit):
    """Names are removed and made again in one batch, for something else."""

    old = {"gone/b": b"old b", "sub/c": b"old c", "x": b"a file"}
    new = {"gone": b"a file now", "sub/c": b"old c", "x/y": b"in a directory"}

    async def change(self, tx, top, world):
        await tx.delete("gone", recursive=True)
        await tx.write("gone", self.new["gone"], mode=MODES["gone"])
        await tx.delete("x")
        await tx.write("x/y", self.new["x/y"])


class RefilledRollback(RollsBack, Refilled):
    pass


class MovedOver(Commit):
    """A directory takes the name of another, which has a different mode."""

    old, new = {"gone/b": b"old b", "sub/c": b"old c"}, {"gone/c": b"old c"}

    async def change(self, tx, top, world):
        await tx.delete("gone", recursive=True)
        await tx.move("sub", "gone")

    def trees(self, world):
        return tree(self.old), tree(self.new) | {"gone": tree(self.old)["sub"]}


class NoLinks(Rollback):
    """The old files are another user's, so the kernel lets nobody else link them."""

    def before_call(self, name, args, top, world):
        if name == "link" and args[1].endswith(".spare"):
            fail(errno.EPERM)


class NoSpares(Rollback):
    """The transaction made no spares, as one of an earlier release does not."""

    async def prepare(self, top):
        await super().prepare(top)
        await anyio.to_thread.run_sync(self._leave_pending, top)

    def _leave_pending(self, top):
        def work(tx):
            tx.write("a", b"new a")
            tx.delete("gone", recursive=True)

        crash(top / "store", work, durable=False)

    async def act(self, top, world):
        async with world.open(top) as store:
            await store.recover()
        world.note("old")


class TornAlready(NoSpares):
    """An earlier cut has torn an exchange, and the slot can only be refilled by a copy."""

    def _leave_pending(self, top):
        crash(top / "store", lambda tx: tx.write("a", b"new a"), durable=False)
        slot = Disk(top / "store").journal().with_suffix(".0")
        slot.rename(f"{slot}.spare")
        slot.hardlink_to(top / "store/a")

    def before_call(self, name, args, top, world):
        if name == "link" and args[0].endswith(".spare"):
            fail(errno.EPERM)


class AppendSecond(Commit):
    """Another program's append comes just before ours."""

    old, new = {"log": b"1\n"}, {"log": b"1\ntheirs\n2\n"}

    async def change(self, tx, top, world):
        self._armed = True
        await tx.append("log", b"2\n")
        await tx.publish()
        world.note("published")

    def before_call(self, name, args, top, world):
        if name == "write" and vars(self).pop("_armed", False):
            world.outsider_writes(top / "store/log", b"theirs\n", mode="ab")

    async def recover(self, top, world):
        """Until the note of the offset is flushed, a person may have to look."""
        async with world.open(top) as store:
            try:
                await store.recover()
            except so.RecoveryRequiredError:
                assert "published" not in world
                assert (top / "store/log").read_bytes().startswith(b"1\ntheirs\n")
                await store.recover(resolve="keep-current")
            else:
                self.judge(top, world)

    def trees(self, world):
        return tree({"log": b"1\ntheirs\n"} if "edited log" in world else self.old), tree(self.new)


class MadeByHand(Commit):
    """After the rollback someone makes the very same file. No second rollback may take it."""

    old, new = {}, {"x": b"new"}
    linked = False

    async def act(self, top, world):
        async with world.open(top) as store, store.transaction() as tx:
            await tx.write("x", b"new")
            await tx.publish()
            if self.linked:
                os.link(top / f"store/.saga/{tx.id}.journal", top / "linked")
                world.on_cut()
            await tx.rollback()
        world.outsider_writes(top / "store/x", b"new")

    def trees(self, world):
        return (tree(self.new if "edited x" in world else self.old),) * 2


class LinkedJournal(MadeByHand):
    """A backup tool has linked the journal, so the rollback may not empty it."""

    linked = True


class Contested(Commit):
    """Someone edits the published files. The rollback fails, and a person restores them."""

    old, new = {"a": b"old a", "log": b"1\n"}, {"a": b"new a", "log": b"1\n2\n"}
    theirs = {"a": b"their a", "log": b"1\n2\ntheirs\n"}
    resolve = "restore"

    async def act(self, top, world):
        async with world.open(top) as store:
            with pytest.raises(so.RollbackError):
                async with store.transaction() as tx:
                    await tx.write("a", b"new a")
                    await tx.append("log", b"2\n")
                    await tx.publish()
                    for name, data in self.theirs.items():
                        world.outsider_writes(top / "store" / name, data)
                    await tx.rollback()
            world.note("artifact")
            world.forget("artifact")
            await store.recover(resolve="restore")
            world.note("old")

    async def recover(self, top, world):
        if "artifact" in world:
            world.forget("artifact")
            async with so.open_store(top / "store", read_only=True) as store:
                [pending] = await store.pending()
                assert pending.recovery is not None, "the artifact is lost"
        await super().recover(top, world)

    async def inspect(self, top, world):
        await super().inspect(top, world)
        for name, data in self.theirs.items():
            assert f"edited {name}" not in world or data in kept(top), "their version is lost"


class ContestedFile(Contested):
    theirs = {"a": b"their a"}


class EditInTheUndo(Contested):
    """The edit comes between the rollback's look at the file and its swap, made with links."""

    exchanges = False

    async def act(self, top, world):
        async with world.open(top) as store:
            with pytest.raises(so.RollbackError):
                async with store.transaction() as tx:
                    await tx.write("a", b"new a")
                    await tx.publish()
                    self._armed = True
                    await tx.rollback()

    def before_call(self, name, args, top, world):
        if name == "link" and vars(self).pop("_armed", False):
            world.outsider_writes(top / "store/a", self.theirs["a"])


class Detached(Steps):
    """A detach that returned is not lost, and nor is the record of how it ended."""

    async def act(self, top, world):
        async with world.open(top) as store:
            async with store.transaction() as tx:
                await tx.write("a", b"newer")
                await tx.append("log", b"2\n")
                await tx.delete("back")
                await tx.step(world.book)
                id = await tx.detach(ttl=3600)
            world.note(f"id {id}")
            world.note("waiting")
            world.forget("waiting")
            async with store.resume(id) as tx:
                await tx.write("a", b"newest")
                await tx.append("log", b"3\n")
                await tx.write("back", b"again")
            world.note("new")

    async def recover(self, top, world):
        async with world.open(top) as store:
            detached = [item for item in await store.pending() if item.state == "detached"]
            assert detached or "waiting" not in world, "the detached transaction is lost"
            world.forget("waiting")
            for item in detached:
                async with store.resume(item.id) as tx:
                    await tx.rollback()
        await super().recover(top, world)

    async def inspect(self, top, world):
        await super().inspect(top, world)
        for id in [fact[3:] for fact in world.facts if fact.startswith("id ")]:
            with pytest.raises(so.SagaError) as caught:
                async with world.open(top) as store, store.resume(id):
                    pass
            outcome = "committed" if "new" in world else "rolled-back"
            assert getattr(caught.value, "outcome", None) == outcome


class Joined(Commit):
    old, new = {"a": b"old a", "log": b"1\n"}, {"a": b"new a", "log": b"1\n2\n"}

    async def prepare(self, top):
        await super().prepare(top)
        shutil.copytree(top / "store", top / "mirror")

    async def change(self, tx, top, world):
        for files in (tx, await tx.join(top / "mirror")):
            await files.write("a", b"new a")
            await files.append("log", b"2\n")

    async def recover(self, top, world):
        async with world.open(top) as store:
            report = await store.recover(stores=[top / "mirror"])
            assert not report.unresolved, report.unresolved[0].recovery
        assert exactly(top / "mirror") == exactly(top / "store"), "the stores differ"
        await super().recover(top, world)


class JoinedRollback(RollsBack, Joined):
    pass


class MovedAfterMany(Commit):
    """A moved directory comes from one of the last slots."""

    old, new = MANY | {"z/gone/a": b"a"}, {"moved-z/gone/a": b"a"}

    async def change(self, tx, top, world):
        await tx.delete("many", recursive=True)
        await tx.move("z", "moved-z")


class Links(Commit):
    """Each swap between a file, a directory and a link. A ``str`` stands for a link."""

    undoable = True
    LONG = "far/" * 40  # Too long to fit in the inode.
    old = {"f2l": b"1", "f2d": b"2", "d2l/x": b"3", "d2f/x": b"4", "l2f": "a", "l2d": "d2f"}
    old |= {"l2l": "c", "removed": "d", "leaves": "e"}
    new = {"f2l": LONG, "f2d/x": b"5", "d2l": "f2d", "d2f": b"6", "l2f": b"7", "l2d/x": b"8"}
    new |= {"l2l": "h", "made": "i", "arrives": "e"}

    async def change(self, tx, top, world):
        for path in ("f2d", "d2l", "d2f", "l2f", "l2d", "removed"):
            await tx.delete(path, recursive=True)
        await tx.move("leaves", "arrives")
        for path, content in self.new.items():
            if path != "arrives":
                await (tx.symlink if isinstance(content, str) else tx.write)(path, content)


class LinksRollback(RollsBack, Links):
    undoable = False


class Rotated(Commit):
    """Files that move as themselves: onto each other, round in a ring, and with their directory."""

    undoable = True
    old = {"log": b"3", "log.1": b"2", "log.2": b"1", "x": b"x", "y": b"y", "dir/z": b"z"}
    new = {"log": b"", "log.1": b"3", "log.2": b"2", "x": b"y", "y": b"x", "other/z": b"z"}

    async def change(self, tx, top, world):
        moves = [("log.1", "log.2"), ("log", "log.1"), ("x", "t"), ("y", "x"), ("t", "y")]
        for source, target in [*moves, ("dir", "other")]:
            await tx.move(source, target, overwrite=True)
        await tx.write("log", b"")


class RotatedRollback(RollsBack, Rotated):
    undoable = False


class MovedBackRollback(Commit):
    """A file without a digest goes from name to name in several batches, and comes back."""

    old = new = {"a": b"x" * 1_100_000}

    async def change(self, tx, top, world):
        for source, target in ["ab", "bc", "ca"]:
            await tx.move(source, target)
            await tx.publish()
        await tx.rollback()

    def judge(self, top, world):
        assert exactly(top / "store") == tree(self.old)


class Keyed(Commit):
    """After the cut, the key is there if and only if the files are new."""

    async def act(self, top, world):
        async with world.open(top) as store:
            await store.run(lambda tx: self.change(tx, top, world), key="k")
            world.note("new")

    async def inspect(self, top, world):
        await super().inspect(top, world)
        await self.act(top, World())
        assert exactly(top / "store") == tree(self.new)


class Drafted(Commit):
    """A draft is made and filled, and after the cut it is committed."""

    new = NEW | {"d/e/new": b"new" * 30_000}

    async def change(self, tx, top, world):
        await super().change(tx, top, world)
        await tx.write("d/e/new", self.new["d/e/new"])

    async def act(self, top, world):
        async with world.open(top) as store:
            await (await store.draft("d")).run(lambda tx: self.change(tx, top, world), key="k")
            world.note("drafted")

    def trees(self, world):
        return tree(self.old), None

    async def inspect(self, top, world):
        async with world.open(top) as store:
            draft = await store.draft("d")
            if "drafted" not in world:
                await draft.run(lambda tx: self.change(tx, top, world), key="k")
            await draft.commit()
        assert exactly(top / "store") == tree(self.new)


class DraftCommit(Commit):
    """Each change is in the draft or in the store."""

    new, paths = Drafted.new, None

    async def prepare(self, top):
        await super().prepare(top)
        await Drafted().act(top, World())

    async def act(self, top, world):
        async with world.open(top) as store:
            await (await store.draft("d")).commit(self.paths)
            world.note("new")

    async def inspect(self, top, world):
        async with world.open(top) as store:
            drafts = await store.drafts()
            assert len(drafts) == bool(self.paths or "old" in world)
            for draft in drafts:
                await draft.commit()
        assert exactly(top / "store") == tree(Drafted.new)


class DraftPart(DraftCommit):
    paths = ("d", "log")
    new = OLD | {name: Drafted.new[name] for name in ("d/e/new", "log")}


class DraftDrop(DraftCommit):
    new = OLD

    async def act(self, top, world):
        async with world.open(top) as store:
            await (await store.draft("d")).drop()
            world.note("dropped")

    async def inspect(self, top, world):
        async with world.open(top) as store:
            for draft in await store.drafts():
                assert "dropped" not in world
                await draft.commit()
                assert exactly(top / "store") == tree(Drafted.new)


class Rewind(Commit):
    old, new = NEW | {"a": b"newest", "log": b"1\n2\n3\n"}, OLD

    async def prepare(self, top):
        await Undo().prepare(top)
        async with so.transaction(top / "store", undoable=True) as tx:
            await tx.write("a", b"newest")
            await tx.append("log", b"3\n")

    async def act(self, top, world):
        async with world.open(top) as store:
            await store.rewind((await store.history())[-1].id)
            world.note("new")

    async def inspect(self, top, world):
        async with world.open(top) as store:
            history = await store.history()
            assert len(history) == 2 + ("new" in world)
            await store.rewind(history[-1].id)
        assert exactly(top / "store") == tree(OLD)


CASES = {
    "commit": Commit(),
    "rollback": Rollback(),
    "first-append": FirstAppend(),
    "group": Group(),
    "new-root": NewRoot(),
    "streamed": Streamed(),
    "steps": Steps(),
    "steps-rollback": StepsRollback(),
    "commit-with": CommitWith(),
    "commit-with-fails": CommitWithFails(),
    "undoable": Undoable(),
    "undo": Undo(),
    "gc": Collect(),
    "no-exchange": NoExchange(),
    "no-exchange-rollback": NoExchangeRollback(),
    "lower-layer": LowerLayer(),
    "made-by-hand": MadeByHand(),
    "linked-journal": LinkedJournal(),
    "contested": Contested(),
    "contested-file": ContestedFile(),
    "edit-in-the-undo": EditInTheUndo(),
    "detached": Detached(),
    "joined": Joined(),
    "joined-rollback": JoinedRollback(),
    "many": Many(),
    "many-rollback": ManyRollback(),
    "moved-after-many": MovedAfterMany(),
    "refilled": Refilled(),
    "refilled-rollback": RefilledRollback(),
    "moved-over": MovedOver(),
    "append-second": AppendSecond(),
    "links": Links(),
    "links-rollback": LinksRollback(),
    "rotated": Rotated(),
    "rotated-rollback": RotatedRollback(),
    "moved-back-rollback": MovedBackRollback(),
    "keyed": Keyed(),
    "drafted": Drafted(),
    "draft-commit": DraftCommit(),
    "draft-part": DraftPart(),
    "draft-drop": DraftDrop(),
    "rewind": Rewind(),
}


def torn(case):
    (case := copy.copy(case)).tears = True
    return case


#: For a disk on which renames tear.
TORN = {f"torn-{name}": torn(case) for name, case in CASES.items()} | {
    "torn-no-links": torn(NoLinks()),
    "torn-no-spares": torn(NoSpares()),
    "torn-already": torn(TornAlready()),
}
# A version that appears in the instant before a rename has no spare, and is left to fsck.
del TORN["torn-edit-in-the-undo"]
#: For the dearer tests, outside the long campaign.
QUICK = ["commit", "steps-rollback", "commit-with", "undoable"]


@contextlib.contextmanager
def explained(where):
    try:
        yield
    except Exception as error:
        error.add_note(f"after a cut {where}")
        raise
