"""A disk that keeps only what it was told to flush. A journaling file system keeps far more.

The library runs on a real directory, and each change that it makes there is recorded. At a cut,
any of the changes that are not flushed yet may be lost, within these rules:

- A rename is atomic. It is flushed once both of its directories are.
- A flush of a file or directory covers its mode and what is in it, and not its own name.
- Changes of one name or of one file's content land in their order, as do removals of its names.
- A change in a directory lands after that directory's rename, and before its removal.
- A link is whole from the start. Only the loop images show whether its inode is flushed.
- A file may have its new length, with zeros for the new bytes.

In a case that ``tears``, as on ext4 without a journal, each name lands by itself. So a rename can
leave both names or neither. Of a directory's two names, ``fsck`` keeps one.
"""

import contextlib
import functools
import os
import re
import shutil
import stat
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from saga_overlay_backends import local
from saga_overlay_backends.local._volume import Volume
from tests.support.faults import WRITES

LIBRARY = Path(local.__file__).parent
#: A state maps ``(directory, name)`` to an inode, and ``(inode, ITSELF)`` to its mode and content.
ITSELF = "."


@dataclass(frozen=True, eq=False)
class Change:
    values: dict
    #: The inodes that must be flushed for it to last.
    owners: frozenset
    #: It cannot overtake an earlier change that ``touches`` something that it ``awaits``.
    touches: frozenset
    awaits: frozenset
    #: The path of each value.
    paths: tuple

    def __str__(self):
        pairs = zip(self.paths, self.values.values(), strict=True)
        return ", ".join(f"{path} = {value!s:.50}" for path, value in pairs)

    def is_moot(self, named):
        """Whether it only changes the content of a file that no name can lead to again."""
        return all(name == ITSELF and inode not in named for inode, name in self.values)


@dataclass(frozen=True)
class Flush:
    inode: int
    #: The file, function and line of each call that led to it, innermost first.
    stack: tuple
    #: The name of what was flushed, without ids and numbers.
    what: str


@dataclass(frozen=True)
class Moment:
    """The disk at one instant."""

    top: int
    lasting: dict
    #: Each change that may be lost, with the flushes that it still waits for.
    pending: dict = field(default_factory=dict)
    facts: frozenset = frozenset()

    def state(self, landed, *, zeroed=False):
        state = self.lasting.copy()
        for change in self.pending:
            if change in landed:
                state.update(change.values)
        for key, new in state.items() if zeroed else ():
            if key[1] == ITSELF and new[1] and (old := self.lasting[key][1]) != new[1]:
                state[key] = new[0], old[: len(new[1])].ljust(len(new[1]), b"\0")
        return state

    def outcomes(self, chance):
        """All or nothing, names or content, each change alone or alone lost, and some at random."""
        everything = set(self.pending)
        names = {change for change in everything if all(k[1] != ITSELF for k in change.values)}
        choices = [set(), everything, names, everything - names]
        for change in self.pending:
            choices += [_with_earlier({change}, self.pending)]
            choices += [everything - _with_later({change}, self.pending)]
        for _ in range(len(everything) // 2):
            drawn = {change for change in self.pending if chance.random() < 0.4}
            choices += [_with_earlier(drawn, self.pending)]
        for landed in dict.fromkeys(map(frozenset, choices)):
            yield Outcome(self, landed, zeroed=False)
            if landed >= everything - names > set():
                yield Outcome(self, landed, zeroed=True)


class Outcome:
    """What one cut has left. Two are equal if they leave the same."""

    def __init__(self, moment, landed, *, zeroed):
        self.moment, self.landed, self.zeroed = moment, landed, zeroed
        self.state = moment.state(landed, zeroed=zeroed)
        self._key = frozenset(self.state.items()), moment.facts

    def __hash__(self):
        return hash(self._key)

    def __eq__(self, other):
        return self._key == other._key

    def __str__(self):
        lines = [f"{'kept' if c in self.landed else 'LOST'} {c}" for c in self.moment.pending]
        return "\n  ".join([f"with {sorted(self.moment.facts)}, zeroed={self.zeroed}", *lines])

    def after_reboot(self):
        return Moment(self.moment.top, self.state, facts=self.moment.facts)


class WeakDisk(contextlib.ExitStack):
    """A real directory, and a record of what is done to it."""

    def __init__(self, top, calls, moment=None):
        """With ``moment``, the directory is made as a process that died then would leave it."""
        super().__init__()
        self.top, self._calls = top, calls
        self._numbers, self._pinned, self._events = {}, set(), []
        self._start = moment
        if moment is not None:
            self._seen = moment.state(moment.pending)
            self._build(moment.top)

    @contextlib.contextmanager
    def running(self, case, world, *, record):
        """The directory is removed afterwards, so that the next disk can take its place."""

        def hook(name, args, proceed):
            case.before_call(name, args, self.top, world)
            if name == "fsync":
                return self._flush(args[0], world) if record else None
            result = proceed()
            if record and name in WRITES:
                self._look()
                world.on_cut()
            return self._renumbered(result) if name in ("stat", "fstat") else result

        def cut():
            self._look()
            self._events.append(frozenset(world.facts))

        if record:
            if self._start is None:
                self._seen = self._scan()[0]
                self._start = Moment(self.top.stat().st_ino, self._seen.copy())
            self._scan()
            self._born = {}
            world.on_cut = cut
        self._calls.flags_work, self._calls.volume = case.exchanges, Volume(tears=case.tears)
        self._tears = case.tears
        try:
            with self._calls.hooked(hook):
                yield
        finally:
            shutil.rmtree(self.top)

    @property
    def flushes(self):
        return [event for event in self._events if isinstance(event, Flush) and event.stack]

    def moments(self, without=()):
        """Each instant of the record, as it would be had those flushes been left out."""
        lasting, pending = self._born | self._start.lasting, self._start.pending.copy()
        for event in self._events:
            if isinstance(event, Change):
                pending[event] = event.owners
            elif not isinstance(event, Flush):
                yield Moment(self._start.top, lasting.copy(), pending.copy(), event)
            elif event not in without:
                pending = {change: owners - {event.inode} for change, owners in pending.items()}
                done = _with_earlier({change for change in pending if not pending[change]}, pending)
                for change in [change for change in pending if change in done]:
                    lasting.update(change.values)
                    del pending[change]
                named = {*lasting.values(), *(v for c in pending for v in c.values.values())}
                pending = {c: owners for c, owners in pending.items() if not c.is_moot(named)}

    def outcomes(self, chance):
        found = (outcome for moment in self.moments() for outcome in moment.outcomes(chance))
        return list(dict.fromkeys(found))

    def outcomes_without(self, flushes, chance):
        """Those that lose something which these flushes would have saved."""
        found = []
        for usual, moment in zip(self.moments(), self.moments(flushes), strict=True):
            if exposed := moment.pending.keys() - usual.pending.keys():
                found += [o for o in moment.outcomes(chance) if exposed - o.landed]
        return list(dict.fromkeys(found))

    def _flush(self, descriptor, world):
        self._look()
        world.on_cut()
        stack, frame = [], sys._getframe()
        while frame := frame.f_back:
            file = Path(frame.f_code.co_filename)
            if file.parent == LIBRARY and file.name != "_system.py":
                stack.append((file.name, frame.f_code.co_name, frame.f_lineno))
        status = self._renumbered(os.fstat(descriptor))
        path = self._scan()[1].get(status.st_ino, "")
        what = "a directory" if stat.S_ISDIR(status.st_mode) else "a file"
        if ".saga/private" in path:  # These are published as the user's own are.
            what += " of private entries"
        elif ".saga" in path:
            what = re.sub(r"\d+", "N", re.sub("[0-9a-f]{24}", "ID", path[path.index(".saga") :]))
        self._events.append(Flush(status.st_ino, tuple(stack), what))
        world.on_cut()

    def _look(self):
        (now, paths), seen = self._scan(), self._seen
        # What is in a directory that has no name any more stays as it was last seen.
        names = {key: None for key in seen if key[0] in paths and key not in now} | now
        names = {key: new for key, new in names.items() if seen.get(key) != new}
        contents = {key: names.pop(key) for key in list(names) if key[1] == ITSELF}
        if self._tears:
            for key, new in names.items():
                owners, own = frozenset(key[:1]), frozenset([key])
                where = (f"{paths[key[0]]}/{key[1]}",)
                self._events.append(Change({key: new}, owners, own, own, where))
        elif names:
            where = tuple(f"{paths[directory]}/{name}" for directory, name in names)
            owners = frozenset(directory for directory, _ in names)
            moved = {*map(seen.get, names)} - {None}
            gone = moved - {*names.values()}
            touches = frozenset({*names, *moved, *_tag("moved", moved), *_tag("in", owners)})
            awaits = frozenset({*names, *moved, *_tag("moved", owners), *_tag("in", gone)})
            self._events.append(Change(names, owners, touches, awaits, where))
        for key, (mode, data) in contents.items():
            if stat.S_ISLNK(mode):
                self._born[key] = mode, data
                continue
            if key not in seen:
                self._born[key] = mode, data and b""
            if key in seen or data:
                owners, own = frozenset(key[:1]), frozenset([key])
                self._events.append(Change({key: (mode, data)}, owners, own, own, (paths[key[0]],)))
        seen.update(names | contents)

    def _scan(self):
        state, paths = {}, {}

        def visit(path):
            status = os.lstat(path)
            if status.st_ino not in self._pinned:  # So that its number is not used again.
                self._pinned.add(status.st_ino)
                # A reader also keeps the library from taking a lease, which would stop this scan.
                how = os.O_PATH | os.O_NOFOLLOW if stat.S_ISLNK(status.st_mode) else os.O_RDONLY
                self.callback(os.close, os.open(path, how))
            inode, data = self._numbers.get(status.st_ino, status.st_ino), None
            paths.setdefault(inode, path.removeprefix(str(self.top)))
            if stat.S_ISDIR(status.st_mode):
                for name in sorted(os.listdir(path)):
                    state[inode, name] = visit(f"{path}/{name}")
            elif stat.S_ISLNK(status.st_mode):
                data = os.fsencode(os.readlink(path))
            else:
                with open(path, "rb", buffering=0) as file:
                    data = _shared(file.readall())
            state[inode, ITSELF] = status.st_mode, data
            return inode

        visit(str(self.top))
        return state, paths

    def _build(self, top):
        children, made = {}, {}
        for (directory, name), inode in self._seen.items():
            if name != ITSELF and inode is not None:
                children.setdefault(directory, []).append((name, inode))

        def make(path, inode):
            mode, data = self._seen[inode, ITSELF]
            if made.setdefault(inode, path) != path:
                return os.link(made[inode], path, follow_symlinks=False)
            if data is None:
                os.mkdir(path)
                # Which name of a directory comes first, and so stays, varies with the state.
                for name, child in sorted(children.get(inode, ()), reverse=len(self._seen) % 2):
                    if self._seen[child, ITSELF][1] is None and child in made:
                        self._drop(inode, name)
                    else:
                        make(f"{path}/{name}", child)
            elif stat.S_ISLNK(mode):
                os.symlink(data, path)
            else:
                Path(path).write_bytes(data)
            if not stat.S_ISLNK(mode):
                os.chmod(path, stat.S_IMODE(mode))
            self._numbers[os.lstat(path).st_ino] = inode
            return None

        make(str(self.top), top)

    def _drop(self, directory, name):
        self._seen[directory, name] = None
        self._start = replace(self._start, lasting=self._start.lasting | {(directory, name): None})

    def _renumbered(self, status):
        """A reboot keeps inode numbers. With new ones the journal would count as copied."""
        if (number := self._numbers.get(status.st_ino)) is None:
            return status
        fields, more = status.__reduce__()[1]
        return os.stat_result((fields[0], number, *fields[2:]), more)


@functools.lru_cache(256)
def _shared(data):
    """One object for equal content, which makes states cheap to keep and to compare."""
    return data


def _tag(word, inodes):
    return [(word, inode) for inode in inodes]


def _with_earlier(changes, pending):
    """These changes, and all that must land before them."""
    found, awaited = set(), set()
    for change in reversed(pending):
        if change in changes or not awaited.isdisjoint(change.touches):
            found.add(change)
            awaited |= change.awaits
    return found


def _with_later(changes, pending):
    """These changes, and all that cannot land without them."""
    found, touched = set(), set()
    for change in pending:
        if change in changes or not touched.isdisjoint(change.awaits):
            found.add(change)
            touched |= change.touches
    return found
