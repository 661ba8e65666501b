import os
import shutil
import subprocess

import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay_backends.memory import MemoryBackend
from tests.support.mounts import lacking
from tests.support.trees import Memory


def patched(files, patch):
    """The files after a patch, in a store in memory."""
    (store := Memory(MemoryBackend())).fill(files)
    with sync.transaction(store.target) as tx:
        tx.apply_patch(patch)
    return store.files()


def refusal(files, patch, kind=so.SagaError):
    """The message. The transaction goes on and commits, so anything that was staged would show."""
    (store := Memory(MemoryBackend())).fill(files)
    with sync.transaction(store.target) as tx, pytest.raises(kind) as raised:
        tx.apply_patch(patch)
    assert store.files() == files
    return str(raised.value)


def diff(body, name="f"):
    return f"--- a/{name}\n+++ b/{name}\n{body}"


def envelope(body):
    return f"*** Begin Patch\n{body}*** End Patch\n"


def update(body, name="f"):
    return envelope(f"*** Update File: {name}\n{body}")


def git(root, *words):
    if shutil.which("git") is None:
        lacking("git")
    identity = ["-c", "user.name=t", "-c", "user.email=t@example.com"]
    plain = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    return subprocess.check_output(["git", *identity, *words], cwd=root, env=plain)


def commit(root, message="a change"):
    git(root, "add", "-A")
    git(root, "commit", "-qm", message)
