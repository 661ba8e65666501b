"""What a commit does early or leaves to a later flush must hold all the same."""

import errno
import hashlib
import os
import time

import pytest

from saga_overlay import sync
from saga_overlay_backends.local import _journal

LARGE = bytes(8 << 20)


@pytest.mark.parametrize("edited", [False, True])
def test_an_old_version_that_was_hashed_early(disk, calls, edited):
    reads, old = [], b"old"
    disk.fill({"a": old})
    time.sleep(0.05)  # Until its timestamps can stand for its content.
    with sync.open_store(disk.root) as store:
        with store.transaction(undoable=True) as tx:
            with calls.hooked(lambda name, _, proceed: reads.append(name) or proceed()):
                tx.write("a", LARGE)
            if edited:
                status = (disk.root / "a").stat()
                (disk.root / "a").write_bytes(old := b"odd")
                os.utime(disk.root / "a", ns=(status.st_atime_ns, status.st_mtime_ns))
        assert "read" in reads
        assert tx.result.changes[0].base_sha256 == hashlib.sha256(old).hexdigest()
        store.undo(tx.id)
    assert disk.files() == {"a": old}


def test_after_a_failed_flush_the_note_is_written_again_with_the_verdict(disk, calls):
    """The kernel may drop the pages that it could not write, and then report success."""
    unflushed, flushed = [], []

    def hook(name, args, proceed):
        if name == "pwrite" and (b'"note"' in args[1] or unflushed) and not flushed:
            unflushed.append(args)
        elif name == "fsync" and unflushed and args[0] == unflushed[0][0]:
            if not flushed:
                for descriptor, data, offset in unflushed:
                    os.pwrite(descriptor, bytes(len(data)), offset)
                flushed.append(None)
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            flushed.append(_journal.parse(os.pread(args[0], 1 << 20, 0)))
        return proceed()

    with sync.open_store(disk.root) as store, calls.hooked(hook):
        with store.transaction(undoable=True) as tx:
            tx.write("a", b"new")
    assert len(unflushed) == 2
    assert [verdict for verdict, _ in flushed[1].verdicts] == ["commit"]
