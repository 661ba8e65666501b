"""Who may use private entries: all who may enter the state directory, but for a user's content.

That has left the protection of its file and of the directories above it. Unless all of those users
could read it there, it is for its writer and the file's owner alone.
"""

import os
import stat
from dataclasses import replace as changed

from msgspec.structs import replace

from saga_overlay.backend import Staging, ancestors
from saga_overlay_backends.local import _permissions as permissions
from saga_overlay_backends.local import _sharing as sharing
from saga_overlay_backends.local._access import READ, SEARCH, Access, grant
from saga_overlay_backends.local._disk import Disk
from saga_overlay_backends.local._metadata import PRIVATE
from saga_overlay_backends.local._system import Place


def prepare_directory(disk: Disk, slot: Place) -> None:
    """In a shared state directory it comes from its slot, so that it never has other rights."""
    if disk.space.shared:
        sharing.make_directory(slot, lambda made: sharing.share(made, disk.space.state))


def set_access(disk: Disk, item: Staging, descriptor: int) -> None:
    if not disk.space.shared:
        # Others may be let in later.
        os.fchmod(descriptor, PRIVATE if item.copy_of else 0o644)
        return
    state = Access.of(disk.space.state)
    files = {path: _access_to_be(disk, item, path) for path in item.copy_of}
    if all(_is_open(disk, path, access, state) for path, access in files.items()):
        sharing.share(descriptor, disk.space.state)
    else:
        owners = {access.owner for access in files.values()}
        owner = owners.pop() if len(owners) == 1 else os.geteuid()
        grant(descriptor, Access(owner, os.getegid(), PRIVATE))


def _access_to_be(disk: Disk, item: Staging, path: str) -> Access:
    place = disk.tree.find(path)
    if place and (status := place.stat()) and stat.S_ISREG(status.st_mode):
        access = permissions.access_at(disk, path)
    else:
        there = replace(item, operation=replace(item.operation, path=path))
        access = permissions.access_of_new_file(disk, there)
    if item.readers is None:
        return access
    same_group = item.group in (None, access.group) or not item.restricts
    return changed(access, mode=access.mode & item.readers & (0o777 if same_group else 0o700))


def _is_open(disk: Disk, path: str, file: Access, state: Access) -> bool:
    for parent in [*ancestors(path)][-2::-1]:
        if disk.tree.find(f"{parent}/_") is None:
            break
        if not sharing.lets_in(Access.of(disk.tree.directory(parent)), state):
            return False
    return file.gives(READ, to_all_who_have=SEARCH, at=state)
