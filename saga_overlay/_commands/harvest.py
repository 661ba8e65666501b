"""Finds what a command has changed, and whether anyone else has changed the same meanwhile."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import stat
from collections.abc import Callable, Collection

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.content import directory_mode
from saga_overlay._changes.refusals import not_a_file
from saga_overlay._commands.environments import is_finder_cache
from saga_overlay._commands.outside import Outside
from saga_overlay._commands.scene import Scene
from saga_overlay._commands.workspace import Placed, Stamp, Workspace
from saga_overlay._model.errors import ConflictError, ConflictReason, InvalidInputError, name_paths
from saga_overlay._model.links import is_link_target
from saga_overlay._model.paths import (
    STATE_DIRECTORY,
    ancestors,
    check_path,
    is_reserved,
    with_ancestors,
)
from saga_overlay._overlay.excludes import Excludes
from saga_overlay._runtime.monitor import Monitor, logger
from saga_overlay._working_copy.checkout import Checkout, Difference, Item
from saga_overlay._working_copy.staging import Staging
from saga_overlay.backend import LEAVES, Entry, Kind

_ABSENT = Stamp(Kind.MISSING)


class Harvest:
    """Call :meth:`gather` in a thread, and then :meth:`stage`."""

    def __init__(
        self,
        changes: ChangeSet,
        scene: Scene,
        workspace: Workspace,
        outside: Outside | None,
        excludes: Excludes,
        monitor: Monitor,
    ) -> None:
        self._changes, self._scene, self._workspace = changes, scene, workspace
        self._outside, self._excludes, self._monitor = outside, excludes, monitor
        self._placed = workspace.placed
        self._is_excluded_directory = functools.cache(self._excludes_directory)
        self._is_real_directory = functools.cache(self._root_has_directory)
        #: Those of the root's paths that were listed with a directory that the command removed.
        self._listed: set[str] = set()
        self._spared = {*scene.spared}
        #: What the command began with and what it left, where they may differ.
        self._old: dict[str, Stamp] = {}
        self._new: dict[str, Stamp] = {}
        #: The store's state of the paths that the changes rest on.
        self._bases: dict[str, Entry] = {}
        self._given: dict[str, Item] = {}
        self._staging = Staging(changes, self._given, scene.files)
        self._difference = Difference({}, {}, {}, {})

    def gather(self, checkout: Checkout) -> None:
        checkout.check_intact()
        if strays := self._workspace.strays():
            raise InvalidInputError(
                f"the command wrote {name_paths(strays)} beside the copy of the root, where it "
                "would be lost; give it an absolute path"
            )
        found, opaque = self._workspace.survey(self._monitor)
        self._workspace.take_stock(found)
        if found.get("", _ABSENT).kind is not Kind.DIRECTORY:
            raise InvalidInputError(
                "the command removed the root itself; remove only what is in it"
            )
        self._find(found, opaque)
        self._vet()
        old, new = self._old, self._new
        leaves = [
            p for p in {*old, *new} if any(s.get(p, _ABSENT).kind in LEAVES for s in (old, new))
        ]
        sources = {p: base for p in leaves if p in self._placed and (base := self._placed[p].base)}
        entries = self._scene.inspect({*leaves, *(name for name, _ in sources.values())})
        drifted = [path for path, (name, seen) in sources.items() if entries[name].sha256 != seen]
        # After the digests, so that those are of what the command began with.
        drifted += self._changed_by_others(leaves, found)
        if drifted:
            raise ConflictError(ConflictReason.DRIFT, {*drifted}, "while the command ran")
        self._given |= self._items_before(entries)
        checkout.given = self._given
        self._difference = difference = checkout.difference_from(self._items_after())
        for path, written in difference.written.items():
            if written.mode and written.mode & (stat.S_ISUID | stat.S_ISGID):
                self._check_runs_as_meant(path, written.origin)
        gone, links = self._staging.gone(difference), self._staging.links(difference)
        changed = {*gone, *links, *difference.written} & entries.keys()
        changed |= {sources[path][0] for path in changed & sources.keys()}
        self._bases = {path: entries[path] for path in changed}
        for path, entry in self._bases.items():
            if entry.kind is Kind.OTHER:
                raise not_a_file(path, entry.kind)

    async def stage(self, check_open: Callable[[], None]) -> None:
        changes, kept = self._changes, self._workspace.placed
        difference = await self._staging.respell(self._difference)
        check_open()
        for path, entry in self._bases.items():
            changes.reads.saw(path, entry)
        self._staging.stage(difference, spared=self._spared)
        # The next command finds these as this one left them, with their times.
        for path, written in difference.written.items():
            if path in kept and (file := changes.staged.files[path]) is not None:
                part = written.part
                sha256 = (
                    hashlib.sha256(part).hexdigest() if isinstance(part, bytes) else part.sha256
                )
                kept[path] = Placed(kept[path].stamp, self._scene.source_of(file), sha256)

    def _find(self, found: dict[str, Stamp], opaque: set[str]) -> None:
        placed, old = self._placed, dict[str, Stamp]()
        touched = {p for p, stamp in found.items() if p not in placed or placed[p].stamp != stamp}
        touched |= placed.keys() - found.keys()
        for path in self._monitor.watch(sorted(touched | opaque)):
            old[path] = placed[path].stamp if path in placed else self._beneath(path, old)
            is_emptied = path in opaque or found.get(path, _ABSENT).kind is not Kind.DIRECTORY
            if self._outside and old[path].kind is Kind.DIRECTORY and is_emptied:
                old |= self._all_beneath(path, old)
        old |= {parent: placed[parent].stamp for parent in with_ancestors(old) - old.keys()}
        for path, before in old.items():
            after = found.get(path, _ABSENT)
            if stat.S_ISSOCK(after.mode):  # Whoever listened on it has ended.
                after = _ABSENT
            if self._workspace.relocation and after.kind is Kind.FILE and is_finder_cache(path):
                continue  # It is good only for the copy.
            if before.kind is after.kind is Kind.DIRECTORY and self._stays(path, before, after):
                continue
            if before.kind is not Kind.MISSING:
                if self._is_excluded(path, before):
                    self._spared.update(ancestors(path))
                    continue
                self._old[path] = before
            if after.kind is not Kind.MISSING and not self._is_excluded(path, after):
                self._new[path] = after

    def _stays(self, directory: str, before: Stamp, after: Stamp) -> bool:
        """Whether nothing about a directory that is still there needs staging."""
        is_on_disk = self._scene.is_on_disk(directory)
        stored = self._scene.stored.get(directory)
        exists = is_on_disk or not directory or (stored and stored.kind is Kind.DIRECTORY)
        has_modes = self._scene.store.capabilities.directories
        if before.mode != after.mode and exists and has_modes:
            if self._is_excluded(directory, after):
                return True
            why = f"the mode of the existing directory {directory or '.'!r} cannot be staged"
            if before.mode & ~after.mode & 0o055:
                raise InvalidInputError(
                    f"{why}, and the command keeps others out of it; chmod it to "
                    f"{after.mode:o} first"
                )
            logger.warning("%s, so it stays %o", why, before.mode)
        return is_on_disk

    def _beneath(self, path: str, old: dict[str, Stamp]) -> Stamp:
        """What the root showed through the upper layer. Its parents have been looked at."""
        if self._outside is None or (root := self._scene.store.local_root) is None:
            return _ABSENT
        parent = path.rpartition("/")[0]
        above = old[parent] if parent in old else self._placed[parent].stamp
        # A staged directory may have taken the place of a link.
        if above.kind is not Kind.DIRECTORY or not self._is_real_directory(parent):
            return _ABSENT
        try:
            return self._workspace.stamp(os.lstat(os.path.join(root, path)))
        except (FileNotFoundError, NotADirectoryError):
            return _ABSENT

    def _all_beneath(self, directory: str, old: dict[str, Stamp]) -> dict[str, Stamp]:
        if directory in self._listed or not self._is_real_directory(directory):
            return {}
        found = {directory: old[directory]}
        for path, kind in sorted(self._scene.store.scan(directory).items()):
            if kind is Kind.SKIPPED:
                self._spared.update(ancestors(path))
            elif path in self._placed:
                found[path] = self._placed[path].stamp
            else:
                found[path] = self._beneath(path, found)
        self._listed.update(found)
        return found

    def _root_has_directory(self, path: str) -> bool:
        parent = path.rpartition("/")[0]
        return not path or (
            self._is_real_directory(parent) and directory_mode(self._scene.store, path) is not None
        )

    def _vet(self) -> None:
        for path, stamp in (*self._old.items(), *self._new.items()):
            if any(map(is_reserved, path.split("/"))):
                raise InvalidInputError(
                    f"the command changed {path!r}, and {STATE_DIRECTORY!r} is a reserved name; "
                    "exclude it"
                )
            if path:
                check_path(f"./{path}")
            if stamp.kind is Kind.OTHER:
                raise not_a_file(path, stamp.kind)

    def _check_runs_as_meant(self, path: str, origin: str | None) -> None:
        """Owners are not staged, so what is setuid for another user would be so for this one."""
        status, root = os.lstat(self._workspace.local(path)), self._scene.store.local_root
        users, groups = {os.geteuid()}, {os.getegid()}
        if root is not None and origin is not None:
            with contextlib.suppress(OSError):
                real = (root / origin).lstat()
                users.add(real.st_uid)
                groups.add(real.st_gid)
        if (status.st_mode & stat.S_ISUID and status.st_uid not in users) or (
            status.st_mode & stat.S_ISGID and status.st_gid not in groups
        ):
            raise InvalidInputError(
                f"{path!r} is setuid or setgid for another owner, and owners cannot be staged; "
                "clear that bit, or exclude it"
            )

    def _changed_by_others(self, leaves: Collection[str], found: dict[str, Stamp]) -> list[str]:
        outside = self._outside
        changed = self._scene.changed_since(leaves, everything=outside is None) if leaves else []
        if outside is not None:
            # The root no longer shows what others have deleted, and the command may have moved it.
            hidden = [
                path
                for path, stamp in found.items()
                if stamp == _ABSENT and path not in self._placed and path not in self._old
                if not self._is_excluded(path, stamp) and not self._is_excluded_directory(path)
            ]
            changed += filter(outside.may_have_changed, self._monitor.watch([*leaves, *hidden]))
            changed += [
                path
                for path in self._listed
                if self._is_real_directory(path) and outside.has_other_names(path)
                if not self._is_excluded_directory(path)
            ]
        return changed

    def _items_before(self, entries: dict[str, Entry]) -> dict[str, Item]:
        # What is renamed out of the root's layer gets another inode, and keeps its time.
        arrived = {
            (stamp.size, stamp.modified, stamp.mode): stamp.inode
            for stamp in self._new.values()
            if stamp.kind is Kind.FILE
        }
        items = {}
        for path, stamp in self._old.items():
            placed, entry = self._placed.get(path), entries.get(path)
            if stamp.kind is Kind.DIRECTORY or entry is None:
                items[path] = Item(stamp.kind, stamp.mode, stamp.inode if placed else None)
            elif stamp.kind is Kind.LINK:
                items[path] = Item(stamp.kind, link=placed.link if placed else entry.link)
            else:
                mark = stamp.size, stamp.modified, stamp.mode
                now = self._new.get(path, _ABSENT)
                has_left = (now.size, now.modified, now.mode) != mark
                inode = stamp.inode if placed else arrived.pop(mark, None) if has_left else None
                sha256 = (placed and placed.sha256) or entry.sha256
                items[path] = Item(stamp.kind, stamp.mode, inode, stamp.size, sha256)
        return items

    def _items_after(self) -> dict[str, Item]:
        """Oldest first, and so they are committed: ``make`` goes by the order of their times."""
        links = {
            (placed.stamp.inode, placed.stamp.modified): placed.link
            for path in self._old
            if (placed := self._placed.get(path)) and placed.link
        }
        items = {}
        for path, stamp in sorted(self._new.items(), key=lambda pair: (pair[1].modified, pair[0])):
            if stamp.kind is Kind.LINK:
                target = links.get((stamp.inode, stamp.modified)) or self._target_of(path)
                items[path] = Item(stamp.kind, link=target)
            else:
                items[path] = Item(stamp.kind, stamp.mode, stamp.inode, stamp.size)
        return items

    def _target_of(self, link: str) -> str:
        local, relocation = os.fsencode(self._workspace.local(link)), self._workspace.relocation
        target = os.readlink(local).decode(errors="surrogateescape")
        if not is_link_target(target := relocation.link_in_root(target) if relocation else target):
            raise not_a_file(link, Kind.OTHER)
        return target

    def _is_excluded(self, path: str, stamp: Stamp) -> bool:
        if not self._excludes.patterns:
            return False
        if stamp.kind is Kind.DIRECTORY:
            return self._is_excluded_directory(path)
        parent = path.rpartition("/")[0]
        return self._is_excluded_directory(parent) or self._excludes.match(path, directory=False)

    def _excludes_directory(self, path: str) -> bool:
        names = filter(None, (path, *ancestors(path)))
        return any(self._excludes.match(name, directory=True) for name in names)
