"""``git apply`` of each kind of diff gives exactly the committed tree."""

import subprocess

import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay._model import limits
from tests.support.git import applied, as_git_sees, copy_of
from tests.support.processes import COMMAND
from tests.support.trees import fill, plant

NAMES = ["with space", "tab\there", "new\nline", 'quo"te', "ü/日本", "-dash", "end ", "a/dev/null"]
#: Each file before and after.
FILES = {
    "lf": (b"a\nb\nc\n", b"a\nB\nc\n"),
    "crlf": (b"a\r\nb\r\n", b"a\r\nB\r\n"),
    "cr": (b"a\rb\r", b"a\rB\r"),
    "ends-change": (b"a\r\nb\r\n", b"a\nb\n"),
    "gains-newline": (b"a", b"a\n"),
    "loses-newline": (b"a\nb\n", b"a\nb"),
    "never-had-one": (b"a\nb", b"A\nb"),
    "bom": (b"\xef\xbb\xbfa\n", b"a\n"),
    "other-breaks": ("a\x0cb\u2028c\x85\n".encode(), "a\x0cB\u2028c\x85\n".encode()),
    "like-a-diff": (b"-- a/x\n\\ No newline\n", b"++ b/x\ndiff --git a/y b/y\n@@ -1 +1 @@\n"),
    "latin-1": (b"caf\xe9\n", b"caf\xe8\n"),
    "binary": (b"\0\1\2", bytes(range(256)) * 9),
    "to-text": (b"\0", b"text\n"),
    "emptied": (b"a\n", b""),
    "far-apart": (b"x\n" * 50, b"y\n" + b"x\n" * 48 + b"y\n"),
    "new-empty": (None, b""),
    "new-binary": (None, b"\0"),
    "gone": (b"a\n", None),
    "gone-empty": (b"", None),
    "gone-binary": (b"\0", None),
    **dict.fromkeys(NAMES, (b"old\n", b"new\n")),
    **{f"made/{name}": (None, b"") for name in NAMES},
}
OLD, NEW = ({n: pair[i] for n, pair in FILES.items() if pair[i] is not None} for i in (0, 1))
OLD_DISK = {"run": b"x\n", "turns": "lf", "to-link": b"x", "to-file": "lf", "to-folder": b"x"}
NEW_DISK = {"run": b"x\n", "turns": "cr", "to-link": "lf", "to-file": b"x", "to-folder/x": "../lf"}


@pytest.mark.parametrize("of", ["draft", "transaction", "commit", "plan"])
@pytest.mark.variants(quick=4, slow=1)
def test_git_applies_it(place, tmp_path, of):
    source = plant(tmp_path / "source", NEW | (NEW_DISK if place.is_disk else {}))
    (source / "lf").chmod(0o755)
    copy = plant(tmp_path / "copy", OLD | (OLD_DISK if place.is_disk else {}))
    mirror = {"into": ".", "prune": True, "links": "keep"}
    place.fill(OLD)
    if place.is_disk:
        plant(place.target, OLD_DISK)
        (source / "run").chmod(0o755)
    with place.open() as store:
        if of == "draft":
            sync.apply_overlay(source, draft := store.draft("d"), **mirror)
            diff = draft.diff()
            draft.commit()
        else:
            words = ["plan", source, place.target, "--into=.", "--prune", "--links=keep", "--diff"]
            diff = of == "plan" and subprocess.check_output([*COMMAND, *words, *place.flags])
            with store.transaction(undoable=True) as tx:
                tx.apply_overlay(source, **mirror)
                diff = tx.diff() if of == "transaction" else diff
            diff = diff or store.diff(tx.id)
    assert applied(diff, copy) == as_git_sees(source)
    if place.is_disk:
        assert as_git_sees(place.target) == as_git_sees(source)
    else:
        assert place.files() == NEW


def test_a_diff_of_some_paths(disk, tmp_path):
    with sync.open_store(disk.root) as store:
        sync.apply_overlay(fill(tmp_path / "source", NEW), draft := store.draft("d"))
        patched = applied(draft.diff(["lf", "ü"]), copy_of(disk.root, tmp_path / "copy"))
    assert sorted(patched) == ["lf", "ü/日本"]


def test_nothing_changed_is_no_text(disk):
    disk.fill({"same": b"same"})
    with sync.transaction(disk.root) as tx:
        tx.write("same", "same")
        assert tx.diff() == ""


def test_too_much_for_a_diff_is_refused(disk):
    with (disk.root / "huge").open("wb") as file:
        file.truncate(limits.DIFF_BYTES + 1)
    with sync.transaction(disk.root) as tx:
        tx.move("huge", "moved")
        with pytest.raises(so.InvalidInputError, match="diff"):
            tx.diff()
        assert [change.path for change in tx.changes()] == ["huge", "moved"]
