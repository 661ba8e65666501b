"""Carries requests to the bucket and replies back, and is where faults strike."""

import math
import re
from collections import Counter
from dataclasses import dataclass

from saga_overlay.backend import RequestError
from saga_overlay_backends.fsspec import _lease, _retries
from saga_overlay_backends.fsspec._drivers import wire

#: What can befall a request. Several may befall the same one.
KINDS = {
    "drop": "it never arrives, and the connection breaks",
    "lose": "the connection breaks, and it arrives all the same",
    "delay": "it takes that long to arrive",
    "linger": "its reply takes that long",
    "twice": "the client sends it again by itself, and the first copy takes that long",
    "503": "it is turned down for now",
    "409": "it is turned down for a rival's request",
    "403": "it is turned down for good",
    "500": "it takes effect, and the reply is an error",
    "504": "a gateway gives up on it, and it arrives all the same",
    "outage": "from here on the process cannot connect, for that long",
    "jam": "for that long, what the process sends is held up, and then arrives all at once",
    "doom": "the process is killed that much later",
    "pause": "the process is paused before it checks its lease",
    "slip": "the process is paused between that check and sending",
    "freeze": "the process is paused once it has been sent",
    "kill": "the process is killed once it has been sent",
    "cancel": "the process's jobs are cancelled once it has been sent",
}
_REFUSALS = ("503", "409", "403")


@dataclass(frozen=True)
class Fault:
    """Strikes the requests of a process that match ``pattern``, as in ``PUT A/a``."""

    process: str
    pattern: str
    kind: str
    seconds: float = 0.0
    #: How many that match it lets pass first, and how many it strikes.
    after: int = 0
    times: int = 1

    def __post_init__(self):
        assert self.kind in KINDS


class Network:
    """Unless ``unbounded`` names a kind of fault, each request keeps to the assumption.

    That is: it arrives before the end of the grace period that follows its sender's lease.
    """

    def __init__(self, world, bucket, *, lease, faults=(), latency=0.01, unbounded=()):
        self.world = world
        self.bucket = bucket
        self.lease = lease
        self.counts = Counter()
        #: How many requests were to publish a file by a copy.
        self.copies = 0
        self.on_cancel = lambda process: None
        self.on_fault = lambda: None
        self._latency = latency
        self.unbounded = unbounded
        self._faults = {}
        self._outages = {}
        self._jams = {}
        for fault in faults:
            watch = [re.compile(fault.pattern).search, -fault.after, fault]
            self._faults.setdefault(fault.process, []).append(watch)

    def send(self, verb, key, *effects):
        """Several effects happen one by one, in any order, like the deletes of one request."""
        world, process, attempt = self.world, self.world.process, wire.current()
        process.check()
        self.counts["requests"] += 1
        fate = self._fate(process, name := f"{verb} {key}")
        if "outage" in fate:
            self._outages[process] = world.now + fate["outage"]
        if "jam" in fate:
            self._jams[process] = world.now + fate.pop("jam")
        if (jammed := self._jams.get(process, 0) - world.now) > 0:
            fate["delay"] = max(fate.get("delay", 0), jammed)
        if "doom" in fate:
            world.at(world.now + fate["doom"], None, process.kill)
        if "pause" in fate:
            process.pause(fate["pause"])
            world.block(0)
        attempt.watched = True
        if world.now < self._outages.get(process, 0):
            world.note(f"{name}: cannot connect")
            world.block(self._hop())
            raise RequestError(None, "cannot connect")
        attempt.sending()
        if fate:
            return self._send_badly(name, effects, fate, attempt)
        replies = self._launch(name, effects, world.now + self._hop(), self._hop())
        world.block()
        attempt.answered += 1
        return _unwrap(replies)

    def _send_badly(self, name, effects, fate, attempt):
        world, process = self.world, self.world.process
        world.note(
            f"{name}: FAULT {', '.join(f'{k} {s:.3f}' if s else k for k, s in fate.items())}"
        )
        latest = self._latest()
        if "slip" in fate:
            most = math.inf if "slip" in self.unbounded else latest - world.now
            process.pause(min(fate["slip"], most))
            world.block(0)
            latest = self._latest() if "slip" in self.unbounded else latest
        latest = math.inf if "delay" in self.unbounded else latest
        if "twice" in fate:
            attempt.sent += 1
            self._launch(name, effects, min(world.now + fate["twice"], latest), None)
        status = next((int(kind) for kind in (*_REFUSALS, "500", "504") if kind in fate), None)
        arrival = max(min(world.now + self._hop() + fate.get("delay", 0), latest), world.now)
        wait = arrival - world.now + 2 * self._hop() + fate.get("linger", 0)
        broken = "drop" in fate or "lose" in fate
        if broken or status == 504:
            wait = 2 * self._hop() + fate.get("linger", 0)
        if attempt.timeout is not None and wait > attempt.timeout:
            wait, broken = attempt.timeout, True
        replies = []
        if not any(kind in fate for kind in ("drop", *_REFUSALS)):
            replies = self._launch(name, effects, arrival, None)
        if "freeze" in fate:
            process.pause(fate["freeze"])
        if "cancel" in fate:
            world.at(world.now, process, self.on_cancel, process)
        if "kill" in fate:
            process.kill()
        world.block(wait + 1e-6)
        if broken:
            raise RequestError(None, "the connection broke")
        attempt.answered += status != 504
        if status is not None:
            raise RequestError(status, f"{status} injected", transient=status != 403)
        return _unwrap(replies)

    def _launch(self, name, effects, arrival, back):
        """Unless ``back`` is ``None``, wake this thread that long after the last effect."""
        world, thread, sender, replies = self.world, self.world.thread, self.world.process, []

        def arrive(effect):
            try:
                replies.append(effect())
            except RequestError as error:
                replies.append(error)
            if len(replies) == len(effects):
                if world.trace is not None:
                    world.note(f"{name} -> {_brief(replies[-1])}", sender.name)
                if back is not None and not sender.dead:
                    world.wake(thread, back)

        for effect in effects:
            early = world.random.random() * self._hop() if len(effects) > 1 else 0
            world.at(max(arrival - early, world.now), None, arrive, effect)
        return replies

    def _fate(self, process, name):
        fate = {}
        for watch in self._faults.get(process.name, ()):
            matches, seen, fault = watch
            if seen < fault.times and matches(name):
                watch[1] += 1
                if seen >= 0:
                    fate[fault.kind] = fault.seconds
                    self.counts[fault.kind] += 1
        if fate:
            self.on_fault()
        return fate

    def _latest(self):
        left = min((lease._until - _retries.now() for lease in _lease.held.values()), default=0)
        return self.world.now + max(left, 0) + self.lease * 0.999

    def _hop(self):
        return self._latency * (0.1 + 2 * self.world.random.random() ** 2)


def _unwrap(replies):
    if isinstance(replies[-1], RequestError):
        raise replies[-1]
    return replies[-1]


def _brief(reply):
    match reply:
        case (dict() as keys, _):
            return " ".join(key.rpartition("/")[2] for key in keys) or "nothing"
        case (stat, bytes() as data):
            return f"{stat.version} {data.rpartition(b'}' + bytes([10]))[2][:70]!r}"
        case None:
            return "none"
    return str(getattr(reply, "version", reply))
