import random

import anyio
import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay._agents import text
from saga_overlay._model import limits
from tests.support.tiers import SEED, amount

BOM = b"\xef\xbb\xbf"


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a\nb\n", "b", "x\r\ny", b"a\nx\ny\n"),
        (BOM + b"a\r\nb", "a\nb", "x\ny\nz", BOM + b"x\r\ny\r\nz"),
        (BOM + b"a\n", "\ufeffa", "b", BOM + b"b\n"),
        (b"top\r\nred\nlow\nend\r\n", "top\nred\nlow", "top\nx\nlow", b"top\r\nx\nlow\nend\r\n"),
        (b"10%\r100%\nred\n", "10%\n100%\nred", "10%\n100%\nblue", b"10%\r100%\nblue\n"),
        (b"a\r\nb\nc\r\n", "a\nb\nc", "new\na\nb\nc", b"new\r\na\r\nb\nc\r\n"),
        (b"a\r\nb\nc\n", "a\nb", "a", b"a\r\nc\n"),
        (b"a\r\nb\nc\r", "a\nb\nc", "A\nB\nC", b"A\r\nB\nC\r"),
        (b"a\rb\nc\r\n", "b", "", b"a\r\r\nc\r\n"),
        (b"caf\xe9\nold\n", "old", "new", b"caf\xe9\nnew\n"),
    ],
)
def test_lines_that_stay_keep_their_bytes(disk, before, old, new, after):
    disk.fill({"f": before})
    (disk.root / "f").chmod(0o750)
    with sync.transaction(disk.root) as tx:
        assert tx.edit("f", old, new) == 1
    assert disk.files() == {"f": after}
    assert (disk.root / "f").stat().st_mode & 0o777 == 0o750


def test_random_edits_do_what_they_would_with_line_feeds():
    chance = random.Random(SEED)

    def some(most):
        return "".join(chance.choices(["a", "b", "\n", "\r\n", "\r"], k=chance.randint(0, most)))

    for _ in range(amount(quick=3000, campaign=300_000)):
        before, old, new = some(14), some(3), some(4)
        plain, plain_old, plain_new = map(text.with_line_feeds, (before, old, new))
        if old and plain_old in plain:
            after, count = text.replace(before, old, new, True)
            assert text.with_line_feeds(after) == plain.replace(plain_old, plain_new)
            assert count == plain.count(plain_old)
            assert text.replace(before, old, old, True)[0] == before


@pytest.mark.parametrize(
    ("content", "old", "new", "kind", "words"),
    [
        (b"x\n  one\ntwo\n", "x\n one", "", so.ConflictError, r"(?s)line 1:.*2: '  one'.*' one'"),
        (b"a\nb\na\n", "a", "", so.InvalidInputError, "2 times, first at lines 1 and 3"),
        (b"}\n}\n}\n", "}\n}", "}\nx\n}", so.InvalidInputError, "2 times"),
        (b"a", "", "x", so.InvalidInputError, "empty"),
        (b"", "a", "x", so.ConflictError, "the file is empty"),
        (b"a", b"a", "x", so.InvalidInputError, "str"),
        (b"a", "a", "\ud800", so.InvalidInputError, "surrogate"),
        ("a".encode("utf-16"), "a", "bb", so.InvalidInputError, "UTF-16"),
        (b"caf\xe9 a!", "a!", "é", so.InvalidInputError, "not UTF-8"),
        (b"a" + b"." * 100, "a", "b", so.InvalidInputError, "too large"),
    ],
)
def test_what_is_refused(disk, monkeypatch, content, old, new, kind, words):
    monkeypatch.setattr(limits, "EDIT_BYTES", 100)
    disk.fill({"f": content})
    with sync.transaction(disk.root) as tx:
        with pytest.raises(kind, match=words):
            tx.edit("f", old, new)
        with pytest.raises(so.NotFoundError):
            tx.edit("missing", "a", "b")
    assert disk.files() == {"f": content}


def test_edits_build_on_what_is_staged(storage):
    storage.fill({"f": b"a a\n"})
    with sync.transaction(storage.target) as tx:
        tx.append("f", "a\n")
        assert tx.edit("f", "a", "b", replace_all=True) == 3
        tx.edit("f", "b b", "c")
    assert storage.files() == {"f": b"c\nb\n"}


def test_a_change_since_the_edit_is_a_conflict(disk):
    disk.fill({"f": b"a\nb\n"})
    with pytest.raises(so.ConflictError), sync.transaction(disk.root) as tx:
        tx.edit("f", "a", "A")
        disk.fill({"f": b"a\ntheirs\n"})
    assert disk.files() == {"f": b"a\ntheirs\n"}


@pytest.mark.parametrize("call", ["edit", "apply_patch"])
def test_tasks_that_change_one_file_lose_nothing(disk, call):
    async def main():
        async with so.transaction(disk.root) as tx, anyio.create_task_group() as group:
            for n in range(8):
                patch = f"--- f\n+++ f\n@@\n-old {n}\n+new {n}\n"
                words = ("f", f"old {n}", f"new {n}") if call == "edit" else (patch,)
                group.start_soon(getattr(tx, call), *words)

    disk.fill({"f": b"".join(b"old %d\n" % n for n in range(8))})
    anyio.run(main)
    assert disk.files() == {"f": b"".join(b"new %d\n" % n for n in range(8))}
