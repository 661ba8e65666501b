"""The programs that run in the simulated processes. They call the library as a user does."""

import asyncio
import contextlib
import re

import saga_overlay as so
from saga_overlay_backends.fsspec._drivers.base import PLAIN
from tests.simulation.checks import is_litter
from tests.simulation.driver import connect
from tests.simulation.kernel import Process
from tests.simulation.ledger import Attempt, Turn
from tests.simulation.script import Script, UserError
from tests.support.reports import async_report_of

#: Leases for which a transaction waits for another's files.
_PATIENCE = 8


class Actor:
    """A process, with its stores and steps."""

    def __init__(self, name, network, ledger, memory):
        self.world, self.network, self.ledger = network.world, network, ledger
        self.process = Process(self.world, name)
        self.reserve = so.Step("reserve", self._reserve, compensate=self._release)
        self.pay = so.Step("pay", self._pay, landed=self._has_paid)
        self._memory = dict(memory)  # What a process learns is its own.
        self.on_detach = lambda: None
        self._stores = {}
        self._patience = _PATIENCE * network.lease
        self._closing = contextlib.AsyncExitStack()
        self._jobs = []

    def start(self, job):
        async def run():
            self._jobs.append(asyncio.current_task())
            self.say(f"begins to {job.kind}")
            try:
                await getattr(self, job.kind)(*job.calls, **job.options)
            except (so.SagaError, UserError) as error:
                self.say(f"gets {type(error).__name__}: {error}")
                self.ledger.errors += [] if self.process.dead else [error]
            finally:
                self._jobs.remove(asyncio.current_task())
                if not self._jobs:
                    self._stores = {}
                    await self._closing.pop_all().aclose()

        self.process.start(run, job.start)

    def cancel(self):
        for task in self._jobs:
            task.cancel()

    def say(self, text):
        if not self.process.dead:
            self.world.note(text)

    async def store(self, name):
        """Jobs that run at the same time share it. ``D`` is the draft in ``A``."""
        if name == "D":
            return await (await self.store("A")).draft("d")
        if name not in self._stores:
            backend = connect(self.network, name, self._memory)
            opening = so.open_store(backend, steps=[self.reserve, self.pay])
            self._stores[name] = await self._closing.enter_async_context(opening)
        return self._stores[name]

    async def transact(self, *calls, lead="A", undoable=False, retries=0, key=None):
        scripts = []

        async def work(tx):
            if scripts:
                scripts[-1].end(None)
            self.ledger.attempts.append(attempt := Attempt(tx.id, self.world.now, undoable))
            scripts.append(Script(self, tx, lead, attempt, Turn()))
            await scripts[-1].run([("key", f"{scope}{key}"), *calls] if key else calls)
            return tx.id

        store = await self.store(lead)
        scope = store.ref if lead == "D" else lead
        with _ending(scripts):
            options = {"retries": retries, "undoable": undoable, "wait_timeout": self._patience}
            id = await store.run(work, key=key, **options)
        self.process.check()
        for attempt in self.ledger.attempts if key else ():
            if attempt.id == id:
                attempt.told.append((f"the key, in {self.process.name}", True))

    async def review(self, verb, path="A/"):
        """Commit or forget the draft, or one path of it."""
        draft, paths = await self.store("D"), [path[2:]] if path[2:] else None
        turns = [Turn([(verb, path, None)], asks="commit")]
        self.ledger.attempts.append(attempt := Attempt("review", self.world.now, False, turns))
        try:
            if verb != "discard":
                await draft.commit(paths, force=verb == "force", wait_timeout=self._patience)
            elif paths:
                await draft.discard(paths, wait_timeout=self._patience)
            else:
                await draft.drop(wait_timeout=self._patience)
        except so.SagaError as error:
            if not (self.process.dead or isinstance(error, so.InDoubtError)):
                attempt.told.append((self.process.name, False))
            raise
        self.process.check()
        attempt.told, attempt.ended = [(self.process.name, True)], self.world.now

    async def resume(self, *calls):
        store, attempt, scripts = await self.store("A"), self.ledger.detached, []
        block = store.resume(attempt.id, wait_timeout=self._patience)
        try:
            with _ending(scripts):
                async with block as tx:
                    scripts.append(Script(self, tx, "A", attempt, Turn()))
                    await scripts[-1].run(calls)
        except (so.TransactionClosedError, so.NotFoundError) as error:
            self.process.check()
            if scripts:
                raise
            self.say(f"cannot resume: {error}")
            if (outcome := getattr(error, "outcome", None)) is None:
                self.ledger.violations.append(f"resume does not tell the outcome: {error}")
            attempt.told.append((f"resume in {self.process.name}", outcome == "committed"))

    async def recover(self, stores="A", resolve=None):
        first, *others = [await self.store(name) for name in stores]
        report = await async_report_of(first, resolve=resolve, stores=others)
        self.process.check()
        self.say(f"recovered: {report}")
        self.ledger.reports.append(report)
        for attempt in self.ledger.attempts:
            if attempt.id in (*report.committed, *report.rolled_back):
                attempt.told.append((self.process.name, attempt.id in report.committed))
        return report

    async def snapshot(self, store="A"):
        began = self.world.now
        files = await (await self.store(store)).snapshot(wait_timeout=2 * self.network.lease)
        self.process.check()
        self.say(f"sees {dict(files)}")
        calls = [("list", f"{store}/", [f"{store}/{path}" for path in files])]
        calls += [("read", f"{store}/{path}", data) for path, data in files.items()]
        turns, told = [Turn(calls, asks="commit")], [("its user", True)]
        self.ledger.attempts.append(Attempt("snapshot", began, False, turns, told, self.world.now))

    async def gc(self, store="A", **limits):
        self.say(f"collected: {await (await self.store(store)).gc(**limits)}")

    async def overwrite(self, path):
        """Like a program that does not use the library."""
        self.network.bucket.put(path, b"outside;", PLAIN)
        self.ledger.outside = path, b"outside;", self.world.now

    async def tidy(self, stores, resolve):
        """What an operator does once all is quiet."""
        if (await self.recover(stores)).unresolved and resolve:
            await self.recover(stores, resolve)
        # A head that arrives after its lease, which the lawless regime allows, is a second draft.
        for _ in [key for key in self.network.bucket.objects if "/private/heads/" in key]:
            await self._commit_the_draft()
        objects = dict(self.network.bucket.objects)
        if self.ledger.detached and not self.ledger.reports[-1].unresolved:
            await self.resume(("fail",))
        for name in stores:
            state = [key for key in objects if key.startswith(f"{name}/.saga/")]
            if any("/history/" in key for key in state):
                commits = await (await self.store(name)).history()
                self.ledger.history |= {(name, commit.id) for commit in commits}
            if any(map(is_litter, state)):
                await self.gc(name, older_than=0, keys_older_than=0)
        self.ledger.objects = objects

    async def _commit_the_draft(self):
        """An entry that arrives after its lease may outlast its content. The error has the cure."""
        while True:
            try:
                return await self.review("force")
            except so.StorageError as error:
                damaged = re.search("its version of '(.*?)'.* discard that file", str(error))
                if not (damaged and "delay" in self.network.unbounded):
                    raise
                self.ledger.errors.append(error)
                await self.review("discard", f"A/{damaged[1]}")

    async def _call(self, context, verb):
        """A call to a service outside the store. Returns what it was told before."""
        await asyncio.sleep(self.world.random.random() * self.network.lease / 10)
        self.process.check()
        self.say(f"tells the service: {verb} {context.key}")
        (told := self.ledger.service.setdefault(context.key, [])).append(verb)
        return told[:-1]

    async def _reserve(self, context):
        self._attempt(context).steps[context.key] = self.process
        await self._call(context, "reserve")

    async def _release(self, context):
        await self._call(context, "release")

    async def _pay(self, context):
        """The service turns down a payment once it has said that there was none."""
        self._attempt(context).final = context.key
        if context.args == "fails" or await self._call(context, "pay") or "fails" in context.args:
            raise UserError("the payment failed, or its reply was lost")

    async def _has_paid(self, context):
        return (await self._call(context, "ask"))[:1] == ["pay"]

    def _attempt(self, context):
        return next(a for a in self.ledger.attempts if a.id == context.transaction_id)


@contextlib.contextmanager
def _ending(scripts):
    """Tells the last script how its block ended."""
    try:
        yield
    except BaseException as error:
        if scripts:
            scripts[-1].end(error)
        raise
    if scripts:  # None has run if the key had committed.
        scripts[-1].end(None)
