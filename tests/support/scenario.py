"""One transaction that does a bit of everything, for the sweeps."""

import shutil

import anyio

import saga_overlay as so
from saga_overlay_backends.memory import MemoryBackend
from tests.support.trees import Disk, Memory, exactly

OLD = {
    "replace": b"old",
    "same": b"same",
    "log": b"one\n",
    "delete": b"doomed",
    "move": b"moving",
    "folder/inner/file": b"inner",
    "becomes-folder": b"file",
}
NEW = {
    "replace": b"newest",
    "same": b"same",
    "log": b"one\ntwo\nthree\n",
    "new/deep/moved": b"moving",
    "new/deep/create": b"created and extended",
    "becomes-folder/child": b"child",
    "delete": b"back again",
}


class Scenario:
    """The steps keep their effects in files beside the store, so that those outlive a process."""

    def __init__(self, folder, kind="local", *, ending="commit"):
        self.folder, self.ending = folder / "scenario", ending
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        self.storage = Disk(self.folder / "root") if kind == "local" else Memory(MemoryBackend())
        self.target = self.storage.target
        self.storage.fill(OLD)
        if kind == "local":
            (self.target / "replace").chmod(0o750)
            (self.target / "folder/inner").chmod(0o700)
        self.before = self._exactly()
        booked, sent = self.folder / "booked", self.folder / "sent"

        async def book(_):
            booked.touch()
            await anyio.sleep(0)

        async def unbook(_):
            await anyio.sleep(0)
            booked.unlink(missing_ok=True)

        self.book = so.Step("book", book, compensate=unbook)
        self.send = so.Step("send", lambda _: sent.touch(), landed=lambda _: sent.exists())
        self.steps = [self.book, self.send]

    async def transact(self, store):
        async with store.transaction() as self.tx:
            tx = self.tx
            await tx.write("replace", await tx.read("replace") + b"er")
            await tx.write("same", b"same")
            await tx.append("log", b"two\n")
            await tx.delete("delete")
            await tx.move("move", "new/deep/moved")
            await tx.write("new/deep/create", b"created")
            await tx.delete("folder", recursive=True)
            await tx.delete("becomes-folder")
            await tx.write("becomes-folder/child", b"child")
            await tx.step(self.book)
            await tx.write("replace", b"newest")
            await tx.append("log", b"three\n")
            await tx.append("new/deep/create", b" and extended")
            await tx.write("delete", b"back again")
            if self.ending == "commit_with":
                await tx.commit_with(self.send)
            elif self.ending == "rollback":
                await tx.publish()
                await tx.rollback()

    def open(self, target=None):
        return so.open_store(target or self.target, steps=self.steps)

    async def run(self):
        async with self.open() as store:
            await self.transact(store)

    async def recover(self, id=None):
        async with self.open() as store:
            report = await store.recover(id)
            assert not report.unresolved
            assert not report.kept
            assert await store.pending() == []

    def state(self):
        """``"old"`` or ``"new"``. Anything in between fails the test."""
        effects = {name for name in ("booked", "sent") if (self.folder / name).exists()}
        if self.storage.files() == NEW:
            assert effects == ({"booked", "sent"} if self.ending == "commit_with" else {"booked"})
            return "new"
        assert self._exactly() == self.before
        assert effects == set()
        return "old"

    def _exactly(self):
        return exactly(self.target) if isinstance(self.storage, Disk) else self.storage.files()
