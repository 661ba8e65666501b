"""What a rollback does about one file, from what the storage shows of it."""

import itertools

import pytest
from msgspec.structs import replace

from saga_overlay._protocol.remedy import Remedy, lookalikes, remedy
from saga_overlay.backend import Action, Entry, Kind, Observation, Operation


def file(content):
    return Entry(kind=Kind.FILE, size=len(content), sha256=content, mode=0o644)


OLD, NEW, THEIRS = file("old"), file("newer"), file("someone else's")
UNHASHED = replace(OLD, sha256=None)
NONE, FOLDER = Entry(kind=Kind.MISSING), Entry(kind=Kind.DIRECTORY)


def operation(action, before=NONE, after=NONE):
    return Operation(action=action, path="a", slot=0, before=before, after=after)


CREATE = operation(Action.CREATE, after=NEW)
REPLACE = operation(Action.REPLACE, OLD, NEW)
APPEND = operation(Action.APPEND, UNHASHED, NEW)
DELETE = operation(Action.DELETE, OLD)
MKDIR = operation(Action.MKDIR, after=FOLDER)
RMDIR = operation(Action.RMDIR, FOLDER)


def seen(current, backup=NONE, **flags):
    return Observation(current=current, backup=backup, **{"landed": True} | flags)


# With no choice made, with "keep-current", and with "restore".
NOTHING = [Remedy.NOTHING] * 3
REVERT = [Remedy.REVERT] * 3
CONTESTED = [Remedy.CONTESTED, Remedy.KEEP_CURRENT, Remedy.RESTORE]
LOST = [Remedy.LOST, Remedy.KEEP_CURRENT, Remedy.LOST]
DAMAGED = [Remedy.DAMAGED, Remedy.KEEP_CURRENT, Remedy.DAMAGED]
IN_USE = [Remedy.IN_USE, Remedy.KEEP_CURRENT, Remedy.IN_USE]
CHOICES = [None, "keep-current", "restore"]

CASES = {
    "never landed": (REPLACE, seen(THEIRS, landed=False), NOTHING),
    "our new file": (CREATE, seen(NEW, ours=True), REVERT),
    "our replacement": (REPLACE, seen(NEW, OLD, ours=True), REVERT),
    "our append": (APPEND, seen(NEW, ours=True), REVERT),
    "our delete": (DELETE, seen(NONE, OLD, ours=True), REVERT),
    "our new directory": (MKDIR, seen(FOLDER, ours=True), REVERT),
    "our removed directory": (RMDIR, seen(NONE, FOLDER, ours=True), REVERT),
    "new file deleted again": (CREATE, seen(NONE), NOTHING),
    "old content put back": (REPLACE, seen(OLD, OLD), NOTHING),
    "old content put back, without a backup": (DELETE, seen(OLD), NOTHING),
    "new file edited": (CREATE, seen(THEIRS), CONTESTED),
    "replacement edited": (REPLACE, seen(THEIRS, OLD), CONTESTED),
    "replacement deleted": (REPLACE, seen(NONE, OLD), CONTESTED),
    "deleted name taken": (DELETE, seen(THEIRS, OLD), CONTESTED),
    "no digests to compare": (replace(REPLACE, before=UNHASHED), seen(UNHASHED, OLD), CONTESTED),
    "an append goes by no digest": (replace(APPEND, before=OLD), seen(OLD), CONTESTED),
    "backup of a replace gone": (REPLACE, seen(NEW, ours=True), LOST),
    "backup of a delete gone": (DELETE, seen(NONE, ours=True), LOST),
    "backup of a directory gone": (RMDIR, seen(NONE, ours=True), LOST),
    "backup damaged": (REPLACE, seen(NEW, THEIRS, ours=True, damaged=True), DAMAGED),
    "open in another program": (APPEND, seen(NEW, ours=True, in_use=True), IN_USE),
}


@pytest.mark.parametrize("case", CASES)
def test_the_remedy_under_each_choice(case):
    done, observation, expected = CASES[case]
    assert [remedy(done, observation, resolve=choice) for choice in CHOICES] == expected


def test_neither_a_bad_backup_nor_an_unasked_overwrite_is_ever_chosen():
    flags = itertools.product([False, True], repeat=3)
    for (ours, damaged, in_use), current, backup, choice in itertools.product(
        flags, [NONE, OLD, NEW, THEIRS], [NONE, OLD], CHOICES
    ):
        observation = seen(current, backup, ours=ours, damaged=damaged, in_use=in_use)
        if remedy(REPLACE, observation, resolve=choice) in (Remedy.REVERT, Remedy.RESTORE):
            assert (backup, damaged, in_use) == (OLD, False, False)
            assert ours or choice == "restore"


@pytest.mark.parametrize(
    ("ours", "earlier_landed", "expected"),
    [
        (True, [True], Remedy.REVERT),
        (True, [True, False], Remedy.NOTHING),
        (False, [True], Remedy.NOTHING),
        (False, [], Remedy.CONTESTED),
    ],
)
def test_a_rollback_that_got_further_is_not_repeated(ours, earlier_landed, expected):
    others = [seen(NEW, landed=landed) for landed in earlier_landed]
    assert remedy(REPLACE, seen(NEW, OLD, ours=ours), lookalikes=others) is expected


@pytest.mark.parametrize(
    ("done", "observation", "earlier", "expected"),
    [
        (REPLACE, seen(OLD), [REPLACE, DELETE, CREATE], [REPLACE, DELETE]),
        (REPLACE, seen(OLD, landed=False), [REPLACE], []),
        (REPLACE, seen(THEIRS), [REPLACE], []),
        (REPLACE, seen(replace(OLD, mode=0o600)), [REPLACE], []),
        (DELETE, seen(NONE), [CREATE, REPLACE], [CREATE]),
        (RMDIR, seen(NONE), [MKDIR], []),
        (APPEND, seen(OLD), [APPEND], [APPEND]),
        (APPEND, seen(NEW), [APPEND], []),
        (REPLACE, seen(OLD), [APPEND], []),
    ],
)
def test_earlier_operations_whose_base_is_at_the_path(done, observation, earlier, expected):
    assert lookalikes(done, observation, earlier) == expected
