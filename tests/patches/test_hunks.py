"""Patches as models and people write and save them."""

import re
import textwrap

import pytest

import saga_overlay as so
from saga_overlay._model import limits
from saga_overlay._patches import placing
from tests.patches.support import diff, envelope, patched, refusal, update

BOM = b"\xef\xbb\xbf"
OLD = {"f": b"1\n2\n\n4\n5\n6\n7\n8\n9\n", "gone": b"x\n"}
NEW = {"f": "1\n2\n\nfür\n5\n6\n7\neight\n9\n".encode(), "d/new": b"a\n\nb\n"}
PLAIN = (
    "--- /dev/null\n+++ b/d/new\n@@ -0,0 +1,3 @@\n+a\n+\n+b\n"
    "--- a/gone\n+++ /dev/null\n@@ -1 +0,0 @@\n-x\n"
    "--- a/f\n+++ b/f\n@@ -2,4 +2,4 @@\n 2\n \n-4\n+für\n 5\n@@ -7,3 +7,3 @@\n 7\n-8\n+eight\n 9\n"
)
ENVELOPE = envelope(
    "*** Add File: d/new\n+a\n+\n+b\n*** Delete File: gone\n"
    "*** Update File: f\n@@\n 2\n \n-4\n+für\n 5\n@@ 6\n 7\n-8\n+eight\n 9\n*** End of File\n"
)


def ranges(new):
    return lambda patch: re.sub("@@ -[27].* @@", new, patch)


FORMS = {
    "clean": str,
    "bytes": str.encode,
    "crlf": lambda p: p.replace("\n", "\r\n"),
    "cr": lambda p: p.replace("\n", "\r"),
    "bom": lambda p: BOM + p.encode(),
    "no last newline": str.rstrip,
    "crlf, no last newline": lambda p: p.replace("\n", "\r\n")[:-1],
    "blank lines": lambda p: "\n\n" + re.sub(r"\n(@@ -7|--- |\*\*\* [DU])", r"\n\n\1", p) + "\n\n",
    "trimmed": lambda p: p.replace("\n \n", "\n\n"),
    "fence": lambda p: f"Here it is:\n\n```diff\n{p}```\n\n- It adds a file.\n+ More\n",
    "fence and list": lambda p: f"```diff\n{p}```\nIt:\n- adds a file\n\n--force is not needed\n",
    "mail": lambda p: f"From {'a' * 40} Mon\n\nOnly in CI: x\n@@\n```diff\n-x\n---\n{p}",
    "blank after names": lambda p: re.sub(r"(?m)^\+\+\+ .*\n", "\\g<0>\n", p),
    "prose": lambda p: f"- First\n--- \n{p}\nThat is all.\n- One\n- Two\n",
    "list": lambda p: f"{p}\n- Adds `new`\n  and more\n",
    "spaces": lambda p: p + "   \n",
    "rule": lambda p: f"{p}\n---\nDone.\n",
    "no plus": lambda p: p.replace("\n+\n", "\n\n"),
    "indented": lambda p: "1. Apply:\n" + textwrap.indent(f"```\n{p}```\n", "   "),
    "shell": lambda p: f"apply_patch <<'EOF'\n{p}EOF\n",
    "signature": lambda p: f"{p}-- \n2.39.5\n\n",
    "wrong lines": ranges("@@ -70,3 +90,3 @@ heading"),
    "counts too low": ranges("@@ -1 +1,2 @@"),
    "counts too high": ranges("@@ -1,20 +1,30 @@"),
    "no numbers": ranges("@@"),
    "dots": ranges("@@ ... @@"),
    "no prefixes": lambda p: re.sub(" [ab]/", " ", p),
    "times": lambda p: re.sub(r"(?m)^[-+]{3} .*", r"\g<0>\t2026-01-02 03:04:05.0 +0000", p),
    "made-up ids": lambda p: p.replace(
        "--- a/f", "diff --git a/f b/f\nindex 1234567..89abcde 100644\n--- a/f"
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("patch", [PLAIN, ENVELOPE], ids=["unified", "envelope"])
def test_each_form_gives_the_same_files(patch, form):
    assert patched(OLD, FORMS[form](patch)) == NEW


TWINS = b"class A:\n  def f():\n    x\n  def g():\n    x\nclass B:\n  def f():\n    x\n"
NO_NEWLINE = "\\ No newline at end of file\n"


@pytest.mark.parametrize(
    ("before", "patch", "after"),
    [
        (b"a\r\nb\r\n", diff("@@\n a\n-b\n+x\n+y\n"), b"a\r\nx\r\ny\r\n"),
        (b"a\r\nb\nc\r\n", diff("@@\n a\n-b\n+x\n c\n"), b"a\r\nx\nc\r\n"),
        (b"a\r\nb\nc\r\n", update("-a\n-b\n-c\n+b\n+c\n+d\n"), b"b\nc\r\nd\r\n"),
        (b"a\r\nb\r\n", diff("@@ -1 +1 @@\n-a\r\n+a\n"), b"a\nb\r\n"),
        (b"a\nb\n", diff("@@ -1 +1 @@\n-a\r\n+x\r\n"), b"x\nb\n"),
        (b"a\rb\rc\r", update(" a\n-b\n+x\n"), b"a\rx\rc\r"),
        (BOM + b"a\nb\n", update("+top\n a\n"), BOM + b"top\na\nb\n"),
        (BOM + b"a\n", diff("@@ -1 +1 @@\n-\ufeffa\n+a\n"), b"a\n"),
        (b"caf\xe9\na\x0cb\nc\n", update("-c\n+d\n"), b"caf\xe9\na\x0cb\nd\n"),
        (b"a\nb", update("-b\n+c\n"), b"a\nc"),
        (b"a\r\nb", update(" b\n+c\n"), b"a\r\nb\r\nc"),
        (b"a\nb", update("-b\n"), b"a\n"),
        (b"b\nb", diff(f"@@\n-b\n{NO_NEWLINE}+b\n"), b"b\nb\n"),
        (b"x\nx\nx\n", diff("@@ -2 +2 @@\n-x\n+y\n"), b"x\ny\nx\n"),
        (b"a\nb\n", diff("@@ -1,0 +2 @@\n+x\n"), b"a\nx\nb\n"),
        (b"a\nb\nc\n", diff("@@\n-c\n+C\n@@\n-a\n+A\n"), b"A\nb\nC\n"),
        (b"a\nb\nc\n", diff("@@\n-a\n+A\n b\n@@\n b\n-c\n+C\n"), b"A\nb\nC\n"),
        (b"a\nb\n\nc\n", diff("@@ -1,3 +1,3 @@\n-a\n+A\n b"), b"A\nb\n\nc\n"),
        (b"a\nb\nc\nd\ne\n", diff("@@ -1,3 +1,4 @@\n a\n-b\n+B\n c\n"), b"a\nB\nc\nd\ne\n"),
        (
            b"a\nb\nc\nd\ne\nf\n",
            diff("@@ -1,3 +1,3 @@\n-a\n+A\n@@ -3,4 +3,4 @@\n-c\n+C\n d\n"),
            b"A\nb\nC\nd\ne\nf\n",
        ),
        (b"a\n", update("@@\n+end\n"), b"a\nend\n"),
        (b"a\nb\n", update("@@ a\n+x\n"), b"a\nx\nb\n"),
        (b"x\nx\n", update("-x\n+y\n*** End of File\n"), b"x\ny\n"),
        (TWINS, update("@@ def g():\n-    x\n+y\n"), TWINS.replace(b"g():\n    x", b"g():\ny")),
        (TWINS, update("@@ class A\n@@ def f\n-    x\n+y\n"), TWINS.replace(b"    x", b"y", 1)),
        (b"a\n", "--- f.orig\n+++ f\n@@\n-a\n+b\n", b"b\n"),
        (b"a\n", "--- old/f\n+++ new/f\n@@\n-a\n+b\n", b"b\n"),
        (b"a\n", diff("@@\n-a\n+b\n") + diff("@@\n-b\n+c\n"), b"c\n"),
        (b"a\n", envelope("*** Delete File: f\n*** Add File: f\n+b\n"), b"b\n"),
        (b"```\na\n", "```diff\n" + diff("@@\n ```\n-a\n+b\n") + "```", b"```\nb\n"),
        (None, diff("@@ -0,0 +1 @@\n+a\n"), b"a\n"),
        (None, envelope("*** Add File: f\n"), b""),
        (b"", "diff --git a/f b/f\nindex e69de29..1234567\n@@ -0,0 +1 @@\n+a\n", b"a\n"),
    ],
)
def test_what_a_file_becomes(before, patch, after):
    assert patched({} if before is None else {"f": before}, patch) == {"f": after}


def test_the_files_of_an_envelope_change_in_order():
    patch = envelope(
        "*** Update File: a\n*** Move to: d/b\n-1\n+2\n*** Add File: a\n+new\n"
        "*** Update File: d/b\n*** Move to: c\n*** Update File: c\n-2\n+3\n"
    )
    assert patched({"a": b"1\n"}, patch) == {"a": b"new\n", "c": b"3\n"}


def test_a_misfit_names_its_file_its_place_and_the_nearest_text():
    files = {"ok": b"a\n", "f": b"top\ndef f():\n\treturn 1\nend\n"}
    patch = diff("@@\n-a\n+b\n", "ok") + diff("@@\n def f():\n-    return 1\n+    return 2\n")
    assert refusal(files, patch, so.ConflictError) == (
        "'f': the hunk at line 8 of the patch does not fit; the nearest text is at line 2:\n"
        "  2: 'def f():'\n"
        "  3: '\\treturn 1'\n"
        "expected at line 3: '    return 1'"
    )


@pytest.mark.parametrize(
    ("content", "patch", "words"),
    [
        (b"x\na\nx\n", diff("@@ -2 +2 @@\n-x\n+y\n"), "fits in 2 places, first at lines 1 and 3"),
        (b"x\nx\na\n", diff("@@ -1 +1 @@\n-x\n+y\n@@ -2 +2 @@\n-a\n+b\n"), "2 places"),
        (TWINS, update("-    x\n+y\n"), "3 places"),
        (TWINS, update("@@ def f():\n-    x\n+y\n"), "2 places"),
        (TWINS, update("@@ class A:\n-    x\n+y\n"), "2 places"),
        (TWINS, update("@@ class C:\n-class B:\n+y\n"), "'@@' of the hunk .* is not there"),
        (TWINS, update("@@ class B:\n-  def g():\n"), "does not fit below 'class B:'"),
        (b"a \n", update("-a\n+b\n"), "does not fit"),
        (b"value = 1\n", update("-value = 2\n"), "nearest text is at line 1"),
        (b"a\nb\n", update("-a\n*** End of File\n"), "at the end of the file"),
        (b"a\n", diff("@@\n+b\n"), "no context"),
        (b"a\n", diff("@@ -0,0 +1 @@\n+b\n"), "new or empty"),
        (b"a\n", diff("@@\n-a\n+b\n@@\n-a\n+c\n"), "same place"),
        (b"a\nb\nc\n", diff("@@ -1,3 +1,3 @@\n-a\n+A\nb\n-c\n+C\n"), "line 10 .*'b' is in a hunk"),
        (b"a\nb\nc\n", diff("@@ -1 +1 @@\n-a\n+A\nb\n-c\n+C\n"), "'b' is in a hunk"),
        (b"a\nFrom b\n c\n", diff("@@\n-a\nFrom b\n- c\n"), "'From b' is in a hunk"),
        (b"a\nb\n", diff("@@\n-a\n+A\nAnd:\n@@\n-b\n+B\n"), "has no file"),
        (b"a\nb\nc\n", update("-a\nb\n-c\n"), "'b' is out of place"),
        (b"a\n", "```diff\n" + diff("@@\n-a\n+b\n"), "cut off.*fence"),
        (b"a\nb\n", diff("@@ -1,2 +1,2 @@\n-a\n"), "cut off; .* counts 1 and 0"),
        (b"a\n", update("-a\n+b\n")[:-14], "cut off.*End Patch"),
        (b"a\n", "*** Update File: f\n-a\n", "Begin Patch"),
        (b"a\n", update(""), "no hunk"),
        (b"a\n", envelope("*** Add File: f\n+b\n"), "a file is there"),
        (b"a\n", envelope("*** Add File: f\n+b\n*** Delete File: f\n"), "a file is there"),
        (b"a\n", envelope("*** Add File: f/g\n+b\n"), "not a directory"),
        (b"a\n", envelope("*** Add File: g\n b\n"), "begins with '\\+'"),
        (b"a\n", update("*** Move to: first\n"), "a file is there"),
        (b"a\n", update("-a\n", "missing"), "does not exist"),
        (b"a\nb\n", "--- a/f\n+++ /dev/null\n@@ -1 +0,0 @@\n-a\n", "not show its line 'b'"),
        (b"a\n", "--- a/f\n+++ b/g\n@@\n-a\n", "two files"),
        (b"a\n", diff("@@\n-a\n", "../f"), "contains '..'"),
        (b"a\n", update("-a\n", "/f"), "absolute"),
        (b"a\n", envelope("*** Add File: .saga/x\n"), "reserved"),
        (b"a\n", envelope("*** Add File: d/.Git/hooks/x\n"), "git's own"),
        (b"a\n", "Binary files a/f and b/f differ\n", "--binary"),
        (b"a\n", "Binary file f has changed\n", "--binary"),
        (b"a\nb\n", diff("@@ ... @@\n-a\n+A\n...\n@@ ... @@\n-b\n+B\n"), "has no file"),
        (b"a\nb\nc\n", diff("@@ -1 +1 @@\n-a\n+A\n\nb\n-c\n+C\n"), "'-c' is in no file's hunk"),
        (b"a\nb\n", update("-a\n+A\n") + "-b\n+B\n", "'-b' is in no file's hunk"),
        (b"a\n", "And:\n```diff\n-a\n+b\n```\n", "'-a' is in no file's hunk"),
        (b"a\n", "1. Then:\n" + textwrap.indent(diff("@@\n-a\n+b\n"), "   "), "indented unlike"),
        (b"a\nb\n", update("@@ -1,0 +2 @@\n+x\n"), "no context"),
        (b"a\nb\n", "```\n" + diff("@@ -2,3 +2,4 @@\n+x\n") + "```\n", "no context"),
        (b"a\n", "diff --git a/m b/m\nnew file mode 160000\n", "submodule"),
        (b"a\n", "diff --git a/f b/f\n-a\n", "a hunk must follow this header, and not '-a'"),
        (b"a\n", "*** f\n--- f\n***************\n", "context diff"),
        (b"caf\xe9\na\n", update("-a\n+é\n"), "different encodings"),
    ],
)
def test_what_is_refused_stages_nothing(content, patch, words):
    first = envelope("*** Add File: first\n+1\n")
    assert re.search(words, refusal({"f": content}, first + patch))


@pytest.mark.parametrize(
    ("patch", "words"),
    [
        ("", "no patch"),
        ("Sorry, I can't.", "no patch"),
        (None, "str or bytes"),
        ("\ud800", "surrogate"),
        (PLAIN.encode("utf-16"), "UTF-16"),
        (PLAIN * 9, "at most"),
        ("```diff\n-x\n```\n" + PLAIN, "in no file's hunk"),
    ],
    ids=range(7),
)
def test_what_is_no_patch(monkeypatch, patch, words):
    monkeypatch.setattr(limits, "PATCH_BYTES", 1000)
    assert words in refusal(OLD, patch, so.InvalidInputError)


def test_the_work_is_bounded(monkeypatch):
    monkeypatch.setattr(placing, "_STEPS", 0)
    assert "repeats itself" in refusal({"f": b"x\n" * 2000}, update(" x\n" * 999 + "-x\n"))
    numbers = range(3000)
    patch = update("".join(f"@@\n-{n}\n+{n}!\n" for n in numbers))
    after = patched({"f": b"".join(b"%d\n" % n for n in numbers)}, patch)
    assert after == {"f": b"".join(b"%d!\n" % n for n in numbers)}
    monkeypatch.setattr(limits, "COPY_BYTES", 3)
    assert "writes at most" in refusal({}, envelope("*** Add File: f\n+long\n"))
