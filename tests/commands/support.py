"""A root to run commands in: under either isolation, as this user or as a plain one."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from saga_overlay import sync
from saga_overlay._commands.runner import why_not_overlay
from tests.support.mounts import lacking, need_root
from tests.support.processes import start, was_killed
from tests.support.trees import exactly, plant
from tests.support.users import STRANGER

WAYS = ["overlay", "copy", "overlay-user", "copy-user"]


def every_way(test):
    """Runs it under each isolation, and again in a child of a plain user's."""

    @functools.wraps(test)
    def wrapper(site, **arguments):
        site.as_user(lambda: test(site, **arguments))

    return pytest.mark.parametrize("site", WAYS, indirect=True)(wrapper)


def only(*ways):
    return pytest.mark.parametrize("site", ways, indirect=True)


class Site:
    def __init__(self, folder, isolation, user=None):
        self.folder, self.isolation, self.is_plain = folder, isolation, bool(user)
        self.root, self.tmp = folder / "root", folder / "tmp"
        self.root.mkdir()
        if isolation == "overlay" and (obstacle := _obstacle()):
            lacking(f"overlayfs: {obstacle}")

    def as_user(self, work):
        if not self.is_plain:
            return work()
        need_root()
        python = _python_for_all()
        for path in (self.folder, self.root, self.tmp):
            os.chown(path, STRANGER.id, STRANGER.id)

        def child():
            os.setgroups([])
            os.setgid(STRANGER.id)
            os.setuid(STRANGER.id)
            os.chdir(self.folder)
            sys.executable, os.environ["HOME"] = python, str(self.folder)
            paths = os.environ["PATH"].split(":")
            os.environ["PATH"] = ":".join(path for path in paths if os.access(path, os.X_OK))
            work()

        assert not was_killed(start(child))
        return None

    def plant(self, entries):
        return plant(self.root, entries)

    def files(self):
        return {name: data for name, (_, data) in exactly(self.root).items() if data is not None}

    @contextlib.contextmanager
    def transaction(self, target=None, **options):
        with sync.transaction(target or self.root, durable=False, **options) as tx:
            yield self.equip(tx)

    def equip(self, tx):
        tx.sh = functools.partial(tx.run_process, isolation=self.isolation)
        return tx

    def run(self, command, **options):
        with self.transaction() as tx:
            return tx.sh(command, **options)


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def is_alive(pid):
    found = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return found.stdout.strip()[:1] not in ("", "Z")


def pids_in(path, count):
    """Those that a command writes there, once it has."""
    words = wait_for(lambda: path.exists() and path.read_text().split()[count - 1 :] and path)
    return [int(word) for word in words.read_text().split()]


@functools.cache
def _obstacle():
    with tempfile.TemporaryDirectory() as root, sync.open_store(root) as store:
        return why_not_overlay(store._inner._backend)


@functools.cache
def _python_for_all():
    # This imports what a child may no longer be allowed to read.
    with tempfile.TemporaryDirectory() as root, sync.open_store(root, durable=False) as store:
        with store.draft("d").transaction() as tx:
            tx.run_process("echo > a", exclude=["b"])
        store.draft("d").commit(undoable=True)
    supervisor = Path(sync.__file__).parents[1] / "_commands/supervisor.py"
    if not STRANGER.may(supervisor) & 4:
        lacking("a checkout that every user can read")
    for python in (sys.executable, shutil.which("python3", path=os.defpath)):
        if python and STRANGER.may(python) & 1:
            return python
    return lacking("a Python that every user can run")
