"""Diffs, patterns and deep trees take time in proportion to their size, or are refused."""

import difflib
import os
import random
import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pathspec import GitIgnoreSpec

import saga_overlay as so
from saga_overlay import sync
from saga_overlay._changes.hunks import hunks
from saga_overlay._overlay.excludes import DEFAULTS, Excludes
from saga_overlay.backend import no_tick
from tests.overlay.archives import tarred
from tests.support.trees import fill


def patched(before, diff):
    """What a strict ``patch`` would make of it."""
    after, done = [], 0
    for line in diff:
        if header := re.fullmatch(r"@@ -(\d+)(,\d+)? \+(\d+)(,\d+)? @@", line):
            start = int(header[1]) - (header[2] != ",0")
            after, done = after + before[done:start], start
            assert len(after) == int(header[3]) - (header[4] != ",0")
            continue
        if line[0] in " -":
            assert before[done] == f"{line[1:]}\n"
            done += 1
        if line[0] in " +":
            after.append(f"{line[1:]}\n")
    return after + before[done:]


LINES = st.lists(st.sampled_from([f"{letter}\n" for letter in "aaaabbcdefghij"]), max_size=30)


@given(LINES, LINES)
def test_a_diff_turns_the_old_lines_into_the_new(before, after):
    assert patched(before, hunks(before, after, no_tick)) == after


def test_an_ordinary_edit_reads_as_difflib_has_it():
    before = [line for n in range(300) for line in (f"def f{n}():\n", "    pass\n", "\n")]
    after = ["import os\n", *before[:100], "    return\n", *before[101:600], *before[603:], "end"]
    expected = [line.rstrip("\n") for line in difflib.unified_diff(before, after)][2:]
    assert list(hunks(before, after, no_tick)) == [*expected, "\\ No newline at end of file"]


def alternating(count, side):
    return [f"{side * (n % 2)}{n}\n" for n in range(count)]


def alternating_twice(count, side):
    return alternating(count // 2, side) * 2


def shuffled(count, side):
    return random.Random(side).choices([f"{n}\n" for n in range(150)], k=count)


@pytest.mark.parametrize("shape", [alternating, alternating_twice, shuffled])
def test_the_work_of_a_diff_grows_with_its_lines(shape):
    def work(count):
        steps, before, after = 0, shape(count, "a"), shape(count, "b")

        def step(*_):
            nonlocal steps
            steps += 1
            assert steps < 1000 * count

        sys.setprofile(step)
        try:
            diff = list(hunks(before, after, no_tick))
        finally:
            sys.setprofile(None)
        assert patched(before, diff) == after
        return steps

    assert work(4000) < 20 * work(400)


def test_lines_that_stay_between_thousands_of_edits_are_not_shown_as_changed():
    diff = list(hunks(alternating(6000, "a"), alternating(6000, "b"), no_tick))
    assert sum(line.startswith("-") for line in diff) == 3000


def test_a_diff_can_be_stopped_within_one_file():
    def stop(_):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        list(hunks(shuffled(1000, "a"), shuffled(1000, "b"), stop))


PIECES = [*"aab//**?!.|(", "/**/", "**/", "[ab]", "[]a]", r"\*", r"\["]
NAMES = ["a", "b", "ab", "aba", "baab", "a~", "._a", ".git", "|", "a\n", "*", ".env.example"]


@given(
    st.lists(st.lists(st.sampled_from(PIECES), max_size=8).map("".join), max_size=3),
    st.lists(st.lists(st.sampled_from(NAMES), min_size=1, max_size=6), min_size=1),
)
def test_excludes_agree_with_pathspec(patterns, paths):
    try:
        excludes = Excludes(patterns)
    except so.InvalidInputError:
        return
    spec = GitIgnoreSpec.from_lines([*DEFAULTS, *excludes.patterns])
    for path in map("/".join, paths):
        for directory in (False, True):
            expected = spec.match_file(path.replace("\n", "\0") + "/" * directory)
            assert excludes.match(path, directory=directory) == expected


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("pattern", "start"),
    [
        ("*a" * 40 + "b", "a" * 250),
        ("**/a/" * 30 + "b", "a/" * 120),
        ("**/*a*a*/" * 20 + "b", "aaaa/" * 99),
    ],
    ids=["stars", "levels", "both"],
)
def test_many_wildcards_do_not_multiply(pattern, start):
    kept = {f"{start}c": b""}
    assert sync.overlay_digest(kept | {f"{start}b": b""}, exclude=pattern) == sync.overlay_digest(
        kept
    )


def test_a_tree_that_is_too_deep_is_refused(disk, tmp_path):
    deep = "d/" * 300 + "file"
    archive = fill(tmp_path, {"deep.tar": tarred([(deep, b"")])}) / "deep.tar"
    disk.fill({deep: b""})
    for source in (disk.root, archive, {deep: b""}):
        with pytest.raises(so.InvalidInputError, match=r"levels deep|too long"):
            sync.freeze_overlay(source, tmp_path / "frozen")
    for call in (sync.plan_overlay, sync.apply_overlay):
        with pytest.raises(so.InvalidInputError, match="128 levels deep"):
            call({"a": b""}, disk.root, into=".", prune=True)
    assert sorted(os.listdir(tmp_path)) == ["deep.tar", "root"]


@pytest.mark.slow
def test_the_deepest_tree_is_frozen_and_applied(disk, tmp_path):
    files = {"d/" * 127 + "file": b"deep"}
    sync.freeze_overlay(files, tmp_path / "frozen")
    sync.apply_overlay(tmp_path / "frozen", disk.root, into=".", prune=True)
    assert disk.files() == files
