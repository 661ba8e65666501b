"""Damaged patches give only typed errors and stage nothing. Whole ones give the right files."""

import base64
import difflib
import re
import zlib

import anyio

import saga_overlay as so
from saga_overlay._changes.git_diff import LENGTHS, blob_id
from saga_overlay.backend import no_tick
from saga_overlay_backends.memory import MemoryBackend
from tests.campaign.effort import amount, chance_for, figures
from tests.campaign.fuzz.mutations import TEXTS, Mutator
from tests.patches import test_hunks as samples
from tests.support.trees import Memory

FILES = samples.OLD | {"bin": b"\0old", "twins": samples.TWINS, "é x": b"\xef\xbb\xbfa\r\nb"}
#: Copies the file's four bytes, and adds three.
DELTA = b"\4\7\x90\4\3new"
WORDS = [
    "@@",
    "@@ -1 +1 @@",
    "--- ",
    "+++ ",
    "diff --git ",
    "\\ No newline",
    "```",
    "\r",
    '"\\377"',
]
WORDS += ["*** End of File", "*** Move to: f", "new file mode 120000", "deleted file mode 100644"]
WORDS += ["--- /dev/null", "+++ /dev/null", "GIT binary patch", "literal 0", "@@ -٣ +1 @@", " ", ""]


def binary(kind, data):
    ids = (blob_id(len(side), [side], no_tick) for side in (b"\0old", b"\0oldnew"))
    packed = zlib.compress(data)[:52]
    line = LENGTHS[len(packed) - 1] + base64.b85encode(packed, pad=True).decode()
    head = f"diff --git a/bin b/bin\nindex {'..'.join(ids)} 100644\nGIT binary patch\n"
    return f"{head}{kind} {len(data)}\n{line}\n\n"


SEEDS = [
    samples.PLAIN,
    samples.ENVELOPE,
    samples.update("*** Move to: d/t\n@@ class A\n@@ def g\n-    x\n+y\n", "twins"),
    binary("literal", b"\0oldnew"),
    binary("delta", DELTA),
    'diff --git "a/\\303\\251 x" b/g\nold mode 100644\nnew mode 100755\nsimilarity index 50%\n'
    'rename from "\\303\\251 x"\nrename to g\n--- "a/\\303\\251 x"\t\n+++ b/g\n'
    "@@ -1,2 +1,2 @@\n a\r\n-b\n\\ No newline at end of file\n+c\n"
    "diff --git a/f b/h\ncopy from f\ncopy to h\n"
    "diff --git a/e b/e\nnew file mode 100644\nindex 0000000..e69de29\n",
]


def damaged(mutator):
    chance = mutator.chance
    if chance.random() < 0.1:  # The checksum would stop nearly all damage to a delta.
        return binary("delta", mutator.raw(DELTA))
    patch = "".join(chance.choices(SEEDS, k=chance.choice([1, 1, 2])))
    for _ in range(chance.choice([1, 1, 2, 4])):
        lines, roll = patch.split("\n"), chance.random()
        at = chance.randrange(len(lines))
        if roll < 0.3:
            lines = mutator.sequence(lines)
        elif roll < 0.5:
            lines.insert(at, chance.choice(WORDS))
        elif roll < 0.65:
            lines[at] = mutator.number_in(lines[at])
        elif roll < 0.8:
            name = chance.choice([*TEXTS, *FILES])
            lines = [re.sub(r"\b(f|g|gone|new)$", lambda _, n=name: n, line) for line in lines]
        else:
            data = mutator.raw(patch.encode(errors="replace"))
            lines = [data.decode(errors="surrogateescape")]
        patch = "\n".join(lines)
    return patch


async def outcome(files, patch):
    """The files after it, or ``None`` if it was refused."""
    (store := Memory(MemoryBackend())).fill(files)
    try:
        async with so.transaction(store.target) as tx:
            try:
                paths = await tx.apply_patch(patch)
            except so.SagaError as error:
                assert await tx.changes() == []
                assert str(error).replace("\n", "").isprintable()
                return None
        after = store.files()
        assert {name for name in files | after if files.get(name) != after.get(name)} <= {*paths}
    except Exception as error:
        error.add_note(f"with {patch!r} on {files}")
        raise
    return after


def test_damaged_patches():
    async def main():
        for seed in SEEDS:
            assert await outcome(FILES, seed) not in (None, FILES)
        mutator = Mutator(chance_for("patches"), "/nowhere")
        for _ in range(amount(quick=300, long=20_000)):
            after = await outcome(FILES, damaged(mutator))
            figures[f"fuzzing: damaged patches {'applied' if after else 'refused'}"] += 1

    anyio.run(main)


def test_random_diffs_of_files_that_repeat_themselves():
    """With wrong counts or lines that fit nowhere, a diff is refused or gives the same file."""
    chance = chance_for("diffs")
    pieces = ["a", "b", "c", "d", "e", "", " ", "-- a/f", "++ b/f", "@@", "```", "- x", "\\ x"]

    def some(most):
        return [f"{piece}\n" for piece in chance.choices(pieces, k=chance.randint(0, most))]

    def miscounted(header):
        return f"@@ -999,{chance.randint(0, 9)} +999,{chance.randint(0, 9)} @@"

    async def main():
        for _ in range(amount(quick=100, long=5000)):
            new = list(old := ["top\n", *some(25)])
            for _ in range(chance.randint(1, 3)):
                at = chance.randint(0, len(new))
                new[at : at + chance.randint(0, 2)] = some(2)
            lines = difflib.unified_diff(old, new, "a/f", "b/f", n=chance.randint(1, 3))
            if old != new:
                patch = "diff --git a/f b/f\n" + "".join(lines)
                before, after = ({"f": "".join(side).encode()} for side in (old, new))
                assert await outcome(before, patch) == after, patch
                loose = await outcome(before, re.sub("(?m)^@@ .*", miscounted, patch))
                assert loose in (None, after), patch
                figures[f"fuzzing: miscounted diffs {'applied' if loose else 'refused'}"] += 1

    anyio.run(main)
