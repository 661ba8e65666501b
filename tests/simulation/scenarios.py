"""What happens in a schedule, as plain data, and how a seed chooses it.

A path starts with the name of its store, as in ``A/d/c``. ``D`` is a draft in ``A``.
"""

import random
from dataclasses import dataclass, field

from tests.simulation.bucket import LARGE
from tests.simulation.network import Fault

#: How far a schedule goes past the assumption, and the faults that then have no bound.
REGIMES = {
    # No pause is longer than two leases, and no request outlasts its lease and the grace period.
    "within": (),
    # Pauses of any length, but not between the last check of a lease and the sending.
    "long-pauses": (),
    # A lone transaction's write leaves after a pause of any length.
    "slipped-write": ("slip",),
    # Anything. The files may end mixed, but the store must come back into use.
    "lawless": ("slip", "delay"),
}


@dataclass(frozen=True)
class Job:
    """``kind`` names a method of ``Actor``, and each of ``calls`` one of ``Script``."""

    process: str
    kind: str
    start: float = 0.0
    calls: tuple = ()
    options: dict = field(default_factory=dict)
    #: What ``start`` counts from, such as ``"fault 1"`` or ``"detach 2"``. It may never come.
    cue: str | None = None


@dataclass(frozen=True)
class Scenario:
    files: dict
    jobs: list
    faults: list
    stores: str = "A"
    regime: str = "within"
    dialect: str = "s3"
    lease: float = 1.0
    latency: float = 0.02
    #: What a person chooses if the last recovery asks, which only an outside writer may cause.
    resolve: str = "keep-current"

    def __str__(self):
        head = f"{self.regime}, {self.dialect}, lease {self.lease} s, latency {self.latency} s"
        return "\n".join(map(str, [head, self.files, *self.jobs, *self.faults]))


_PATHS = ("A/a", "A/b", "A/d/c")
#: Matches a change to one of the user's files.
FILE = r"^(PUT|DELETE) \w+/[^.]"
#: Where to strike, and how many such requests a process is likely to make.
_TARGETS = [
    *[(FILE, 3)] * 5,
    *[(r"^(?!GET|HEAD|LIST)", 14)] * 3,
    *[(r"^PUT .*round-", 1)] * 2,
    *[(r"^DELETE .*\.saga", 3)] * 2,
    (r"^PUT .*record-", 3),
    (r"^PUT .*claim-", 2),
    (r"^PUT .*owner-", 3),
    ("", 40),
]
#: Faults that strike one request together, and how often each set is chosen.
_MIXES = {
    ("kill",): 6,
    ("kill", "drop"): 2,
    ("kill", "delay"): 4,
    ("lose",): 3,
    ("lose", "delay"): 5,
    ("lose", "linger"): 1,
    ("lose", "freeze"): 1,
    ("lose", "delay", "outage"): 1,
    ("504", "delay"): 1,
    ("drop",): 2,
    ("delay",): 2,
    ("linger",): 1,
    ("twice",): 2,
    ("500",): 1,
    ("503",): 1,
    ("409",): 1,
    ("403",): 2,
    ("outage",): 2,
    ("jam",): 3,
    ("jam", "doom"): 5,
    ("pause",): 4,
    ("slip",): 2,
    ("freeze",): 4,
    ("freeze", "delay"): 1,
    ("cancel",): 2,
}


def generate(seed):
    return _Generator(seed).scenario()


class _Generator:
    def __init__(self, seed):
        self.random = random.Random(f"scenario {seed}")
        self.regime = self.pick(dict(zip(REGIMES, (70, 20, 7, 3), strict=True)))
        self.lease = self.random.choice([0.5, 1.0])
        self.paths = self.random.sample(_PATHS, self.pick({1: 1, 2: 4, 3: 2}))
        self.theme = self.pick({"plain": 2, "join": 1, "detach": 1})
        if self.regime != "slipped-write" and seed % 5 == 4:
            self.theme = "drafts" if seed % 15 != 4 else "keys"
        elif self.regime != "slipped-write" and seed % 10 == 3:
            self.theme = "crowd"
        self.stores = "AB" if self.theme == "join" else "A"
        if self.theme == "join":
            self.paths = [*self.paths[:2], "B/a"]
        self.serial = 0

    def pick(self, weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    def chance(self, share):
        return self.random.random() < share

    def leases(self, most):
        return round(self.random.uniform(0, most) * self.lease, 3)

    def scenario(self):
        alone = self.regime == "slipped-write"
        # Where a delete has no condition, one that slips out can destroy any version.
        dialect = self.pick({"s3": 5, "gcs": 3, "s3-short-pages": 1, "minio": not alone})
        files = {path: self.content() for path in self.paths if self.chance(0.75)}
        jobs = [self.transaction(n) for n in range(1 if alone else self.pick({1: 1, 2: 6, 3: 2}))]
        if self.theme == "detach":
            jobs[:1] = self.detached(alone)
        elif self.theme == "keys":
            jobs = [self.keyed(n) for n in range(self.pick({2: 2, 3: 2}))]
        elif self.theme == "crowd":
            jobs = [*self.crowd(), *jobs[1:2]]
        elif self.theme == "drafts":
            jobs = [*self.drafting(), *jobs[: self.chance(0.4)]]
        for n in range(self.pick({0: 3 * (not alone), 1: 3, 2: 4})):
            cue = self.pick({None: 1, "fault 1": 4, "fault 2": n})
            stores = self.random.choice(["AB", "AB", "BA", "A", "B"]) if self.stores[1:] else "A"
            start = self.leases(0.4 if cue else 1.5)
            jobs.append(Job(f"recoverer{n}", "recover", start, (), {"stores": stores}, cue))
        if not alone and self.chance(0.15):
            options, cue = {"store": self.path()[0]}, self.random.choice([None, "fault 1"])
            jobs.append(Job("reader", "snapshot", self.leases(2), (), options, cue))
        # Neither a draft's files nor a group's show which transaction wrote them.
        is_plain = self.theme not in ("drafts", "crowd")
        if not alone and dialect != "minio" and is_plain and self.chance(0.1):
            jobs.append(Job("outsider", "overwrite", self.leases(2), options={"path": self.path()}))
        elif not alone and self.chance(0.05):
            jobs.append(Job("collector", "gc", self.leases(4)))
        if alone:
            faults = self.slip(jobs)
        else:
            count = self.pick({0: 1, 1: 5, 2: 8, 3: 8, 5: 6, 8: 2})
            faults = [fault for _ in range(count) for fault in self.faults(jobs)]
        return Scenario(
            files=files,
            jobs=jobs,
            faults=faults,
            stores=self.stores,
            regime=self.regime,
            dialect=dialect,
            lease=self.lease,
            latency=self.lease * self.random.choice([0.01, 0.03]),
            resolve=self.random.choice(["keep-current", "restore"]),
        )

    def path(self):
        return self.random.choice(self.paths)

    def content(self):
        """Some content recurs, and with it the version where that is a hash."""
        self.serial += 1
        if self.chance(0.2):
            return b"same;"
        is_large = self.chance(0.5 if self.theme == "drafts" else 0.15)
        return f"v{self.serial};".encode().ljust(LARGE + 8 if is_large else 0, b".")

    def transaction(self, number):
        options = {"undoable": self.chance(0.15), "retries": self.pick({0: 4, 2: 1})}
        if self.theme == "join":
            options["lead"] = self.pick({"A": 2, "B": 1})
        process = f"owner{number - bool(number and self.chance(0.1))}"
        start = self.leases(self.random.choice([0.1, 0.5, 3])) if number else 0.0
        cue = "fault 1" if number and self.chance(0.3) else None
        return Job(process, "transact", start, (*self.calls(), *self.ending()), options, cue)

    def keyed(self, number):
        options = {"key": self.pick({"k": 4, "other": 1}), "retries": self.pick({0: 1, 2: 2})}
        start = self.leases(self.random.choice([0.1, 0.5, 6])) if number else 0.0
        return Job(f"owner{number}", "transact", start, tuple(self.calls()), options)

    def crowd(self):
        """Small transactions of one process, which queue for a file and so commit in groups."""
        jobs = []
        for number in range(self.pick({3: 2, 4: 2})):
            calls = [("append", self.paths[0], f"n{number};".encode())]
            if self.chance(0.5):
                calls += [call for call in self.calls(steps=False) if call[0] != "publish"][:1]
            options = {
                "key": self.pick({None: 4, f"k{number}": 1}),
                "retries": self.pick({0: 1, 2: 1}),
            }
            start = number and 0.1 * self.lease + self.leases(0.1)
            jobs.append(Job("owner0", "transact", start, tuple(calls), options))
        return jobs

    def drafting(self):
        """Workers on one draft, and those who race them to commit or forget it."""
        jobs, paths = [], self.paths
        self.paths = [f"D{path[1:]}" for path in paths]
        for number in range(self.pick({1: 2, 2: 3, 3: 1})):
            calls = [call for call in self.calls(steps=False) if call[0] not in ("list", "move")]
            options = {"lead": "D", "key": self.pick({None: 3, "k": 1}), "retries": 2}
            start = self.leases(self.random.choice([0.5, 4])) if number else 0.0
            jobs.append(Job(f"worker{number}", "transact", start, tuple(calls), options))
        self.paths = paths
        for number in range(self.pick({1: 2, 2: 2})):
            name, start = f"reviewer{number}", self.lease / 2 + self.leases(4)
            if self.chance(0.25):
                jobs.append(Job(name, "transact", start, (("apply_draft",), *self.ending())))
            else:
                verb = self.pick({"apply": 5, "force": 1, "discard": 2})
                jobs.append(Job(name, "review", start, (verb, self.pick({"A/": 2, paths[0]: 1}))))
        self.random.shuffle(jobs)
        return jobs

    def detached(self, alone):
        """A transaction that detaches, and those who race to resume it."""
        turns = self.pick({1: 3, 2: 1})

        def detach():
            return "detach", 0.01 + self.leases(2) if self.chance(0.2) else 200

        calls, options = (*self.calls(), detach()), {"undoable": self.chance(0.15)}
        jobs = [Job("owner0", "transact", 0.0, calls, options)]
        for turn in range(1, turns + 1):
            for _ in range(1 if alone else self.pick({1: 1, 2: 2})):
                ending = [detach()] if turn < turns else self.ending()
                calls, cue = (*self.calls(), *ending), f"detach {turn}"
                start = self.leases(self.random.choice([0.05, 3]))
                name = f"resumer{len(jobs)}"
                jobs.append(Job(name, "resume", start, calls, {}, cue))
        return jobs

    def calls(self, *, steps=True):
        calls = [self.change()]
        for _ in range(self.pick({0: 1, 1: 4, 2: 3, 4: 2})):
            kind = self.pick({"change": 12, "publish": 4, "step": 2 * steps, "think": 1, "read": 2})
            if kind == "change":
                calls.append(self.change())
            elif kind == "read":
                path = self.path()
                calls.append(("read", path) if self.chance(0.7) else ("list", path[:2]))
            else:
                calls.append(("think", self.leases(1.5)) if kind == "think" else (kind,))
        return calls

    def ending(self):
        ending = self.pick({"commit": 13, "fail": 3, "rollback": 1, "commit_with": 3})
        if ending == "commit_with":
            return [(ending, self.pick({"lands": 4, "fails": 1, "lands and fails": 1}))]
        return [] if ending == "commit" else [("publish",), (ending,)]

    def change(self):
        kind = self.pick({"write": 5, "append": 3, "delete": 2, "derive": 3, "move": 1})
        if kind == "delete":
            return kind, self.path()
        if kind in ("derive", "move"):
            return kind, self.path(), self.path()
        return kind, self.path(), self.content()

    def faults(self, jobs):
        names = [job.process for job in jobs if job.kind not in ("overwrite", "snapshot")]
        process = self.random.choice([names[0], *names])
        private = [(r"^(PUT|DELETE) .*/private/", 4)] * 6 * (self.theme in ("drafts", "keys"))
        pattern, span = self.random.choice(_TARGETS + private)
        after = min(self.random.randrange(span), self.random.randrange(2 * span))
        mix = self.pick(_MIXES)
        if self.chance(0.06):
            return [Fault(process, r"^PUT .*owner-", "drop", after=1 + after % 3, times=12)]
        repeats = mix[0] in ("drop", "lose", "500", "503", "403") and self.chance(0.3)
        times = self.random.choice([2, 7, 25]) if repeats else 1
        return [Fault(process, pattern, kind, self.seconds(kind), after, times) for kind in mix]

    def seconds(self, kind):
        if kind in ("pause", "freeze", "slip"):
            return self.leases(2 if self.regime == "within" else 6)
        if kind == "doom":
            return self.leases(0.5)
        if kind in ("delay", "twice", "linger", "jam"):
            if self.regime == "lawless":
                return self.leases(6)
            return self.random.choice([self.leases(0.3), self.leases(2), 2 * self.lease])
        return self.leases(6) if kind == "outage" else 0.0

    def slip(self, jobs):
        names = [job.process for job in jobs if job.kind != "recover"]
        pattern, span = self.random.choice(_TARGETS)
        seconds = 2 * self.lease + self.leases(4)
        after = self.random.randrange(span)
        return [Fault(self.random.choice(names), pattern, "slip", seconds, after)]
