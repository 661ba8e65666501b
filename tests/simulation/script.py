"""The calls that a transaction can make in a scenario."""

import asyncio
import hashlib

import saga_overlay as so
from saga_overlay_backends.fsspec._memo import NONCE


class UserError(Exception):
    """What the user's own code raises."""


class Script:
    """Makes the calls of one turn of a transaction, and writes down what they did."""

    def __init__(self, actor, tx, lead, attempt, turn):
        self._actor, self._tx, self._lead = actor, tx, lead
        self._attempt, self._turn = attempt, turn
        self._note = lambda *call: turn.calls.append(call)
        actor.process.check()
        attempt.turns.append(turn)

    async def run(self, calls):
        self._actor.say(f"holds {self._tx.id}")
        for name, *arguments in calls:
            await getattr(self, name)(*arguments)
        if self._turn.asks is None and ("rollback",) not in calls:
            self._turn.asks = "commit"

    def end(self, error):
        actor, attempt, turn = self._actor, self._attempt, self._turn
        committed = self._tx.result is not None
        # A cancellation may come too late to stop a detach.
        detached = turn.detached or (turn.asks == "detach" and not isinstance(error, Exception))
        if actor.process.dead or detached or isinstance(error, so.InDoubtError):
            return
        actor.say(f"ends {attempt.id}; committed: {committed}")
        attempt.told.append((f"its owner {actor.process.name}", committed))
        if isinstance(error, so.RollbackError):
            return
        attempt.ended = min(attempt.ended, actor.world.now)
        # A write that slips out and is taken back can bring an earlier nonce with it.
        if committed or actor.network.unbounded:
            return
        for key, found in actor.network.bucket.objects.items():
            nonce = found.stat.attributes.metadata.get(NONCE, "")
            if nonce.startswith(attempt.id) and "/.saga/" not in key:
                actor.ledger.violations.append(
                    f"{attempt.id} ended without RollbackError while its {key} was in place"
                )

    async def read(self, path):
        files, name = await self._locate(path)
        try:
            data = await files.read(name)
        except so.NotFoundError:
            data = None
        self._note("read", path, data)
        return data

    async def list(self, prefix):
        files, name = await self._locate(prefix)
        self._note("list", prefix, [prefix[:2] + path for path in await files.list(name)])

    async def write(self, path, data):
        files, name = await self._locate(path)
        await files.write(name, data)
        self._note("write", path, data)

    async def append(self, path, data):
        files, name = await self._locate(path)
        await files.append(name, data)
        self._note("append", path, data)

    async def delete(self, path):
        files, name = await self._locate(path)
        await files.delete(name, missing_ok=True)
        self._note("delete", path, None)

    async def derive(self, source, target):
        digest = hashlib.sha256(await self.read(source) or b"").hexdigest()
        await self.write(target, f"from {digest[:6]};".encode())

    async def move(self, source, target):
        if (
            source != target
            and source[0] == target[0]
            and (data := await self.read(source)) is not None
        ):
            files, name = await self._locate(source)
            await files.move(name, target[2:], overwrite=True)
            self._note("write", target, data)
            self._note("move", target, source)
            self._note("delete", source, None)

    async def key(self, key):
        self._note("key", key, None)

    async def apply_draft(self):
        await self._tx.apply_draft(await self._actor.store("D"))
        self._note("apply", "A/", None)

    async def publish(self):
        await self._tx.publish()

    async def step(self):
        await self._tx.step(self._actor.reserve)

    async def think(self, seconds):
        await asyncio.sleep(seconds)

    async def fail(self):
        raise UserError("the block failed")

    async def rollback(self):
        await self._tx.rollback()

    async def commit_with(self, outcome):
        self._turn.asks = "commit"
        await self._tx.commit_with(self._actor.pay, outcome)

    async def detach(self, ttl):
        self._turn.asks = "detach"
        await self._tx.detach(ttl=ttl)
        self._actor.process.check()
        self._actor.say(f"has detached {self._tx.id}")
        self._turn.detached, self._actor.ledger.detached = True, self._attempt
        self._actor.on_detach()

    async def _locate(self, path):
        store, _, name = path.partition("/")
        if store == self._lead:
            return self._tx, name
        return await self._tx.join(await self._actor.store(store)), name
