"""What a command sees, what becomes of its changes, and what it cannot harm."""

import logging
import os
import py_compile
import shutil
import signal
import stat
import subprocess
import sys
import threading
import time
import venv
from pathlib import Path

import anyio
import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay._commands import outside
from saga_overlay._model import limits
from saga_overlay._working_copy import checkout
from tests.commands.support import every_way, is_alive, only, pids_in, wait_for
from tests.support.loops import on_both_loops
from tests.support.mounts import Mounts, need_root
from tests.support.processes import crash, start, was_killed
from tests.support.tiers import amount
from tests.support.trees import exactly, planted

LARGE = bytes(range(256)) * 5000


def changes(tx):
    return {change.path: change.kind for change in tx.result.changes}


def meanwhile(site, tx, script, act):
    """Runs ``act`` after the script, and before the command ends."""
    ready, done = site.folder / "ready", site.folder / "done"

    def other():
        try:
            wait_for(ready.exists)
            act()
        finally:
            done.touch()

    (thread := threading.Thread(target=other)).start()
    try:
        return tx.sh(f"{script}; touch {ready}; until [ -e {done} ]; do sleep 0.01; done")
    finally:
        thread.join()


@every_way
def test_it_sees_what_is_staged_and_what_earlier_commands_did(site):
    site.plant({"log": b"1", "gone/a": b"g", "old": LARGE, "same": b"s", "link": "same"})
    with site.transaction() as tx:
        tx.append("log", "2")
        tx.delete("gone", recursive=True)
        tx.move("old", "sub/moved")
        tx.write("run.sh", "#!/bin/sh\necho 3 >> log", mode=0o755)
        tx.delete("link")
        tx.write("link/inside", "i")
        first = tx.sh("./run.sh; ls -A . link; wc -c < sub/moved").stdout.split()
        assert first == b".: link log run.sh same sub link: inside 1280000".split()
        tx.append("log", "4")
        tx.publish()
        tx.write("same", "t")
        assert tx.sh(["cat", "log", "same"]).stdout == b"123\n4t"
        assert tx.sh("cat moved | wc -c; rm ../run.sh", cwd="sub").stdout.split() == [b"1280000"]
    assert site.files() == {"log": b"123\n4", "same": b"t", "sub/moved": LARGE, "link/inside": b"i"}


@pytest.mark.variants(quick=2, slow=1)
@pytest.mark.parametrize("in_draft", [False, True], ids=["store", "draft"])
def test_any_storage(storage, folder, in_draft):
    storage.fill({"d/a": b"1", "d/b": b"2", "same": b"s", "theirs": b"t"})
    with sync.open_store(storage.target) as store:
        place = store.draft("d") if in_draft else store
        with place.transaction() as tx:
            tx.write("staged", "3")
            tx.run_process("cat d/* staged > all; rm -r d; echo 'cat all' > go; chmod +x go")
            storage.fill({"theirs": b"edited"})
            assert tx.run_process("./go; cat theirs").stdout == b"123edited"
        with place.transaction() as tx:
            assert tx.run_process("./go; echo 4 >> all; ls").stdout == (
                b"123all\ngo\nsame\nstaged\ntheirs\n"
            )
        assert changes(tx) == {"all": "modify"}
        with pytest.raises(so.ConflictError, match="same"), place.transaction() as tx:
            tx.run_process("echo ours > same")
            storage.fill({"same": b"also edited"})
        if in_draft:
            assert "all" not in storage.files()
            place.commit()
    expected = {"all": b"1234\n", "go": b"cat all\n", "staged": b"3", "theirs": b"edited"}
    assert storage.files() == expected | {"same": b"also edited"}


@only("overlay")
def test_an_editable_install_sees_what_is_staged(site):
    site.plant({"src/module.py": b"print('old')"})
    (site.folder / "editable.pth").write_text(f"{site.root}/src")
    program = f"import site; site.addsitedir({str(site.folder)!r}); import module"
    with site.transaction() as tx:
        tx.write("src/module.py", "print('new')")
        assert tx.sh([sys.executable, "-BSc", program]).stdout == b"new\n"


def with_environment(site, install):
    """A project whose tool writes beside its own source, and into the environment."""
    site.plant({"src/tool.py": b"raise SystemExit('the old code')"})
    venv.create(home := site.root / ".venv", symlinks=True)
    [packages] = home.glob("lib/*/site-packages")
    if install == "path":
        (packages / "tool.pth").write_text(f"{site.root}/src\n")
    else:
        (packages / "tool.pth").write_text("import __editable___tool_finder\n")
        finder = packages / "__editable___tool_finder.py"
        finder.write_text(f"import sys; sys.path.append('{site.root}/src')")
        py_compile.compile(finder)
    (home / "bin/tool").write_text(f"#!{home}/bin/python\nimport tool\n")
    (home / "bin/tool").chmod(0o555)
    return "import sys; open(__file__ + '.out', 'a').write('x'); open(sys.prefix + '/out', 'w')"


@pytest.mark.parametrize("install", ["path", "finder"])
def test_an_environment_in_the_root_does_not_reach_the_real_files(site, install):
    code, env = with_environment(site, install), {"PATH": os.defpath}
    before = site.files()
    with site.transaction() as tx:
        tx.write("src/tool.py", code)
        for command in (".venv/bin/tool", ". .venv/bin/activate && tool"):
            tx.sh(command, env=env, exclude="/src/__pycache__")
        tx.sh("mv .venv/bin/tool moved; touch .venv/bin/activate")
        assert site.files() == before
    before["moved"] = before.pop(".venv/bin/tool")
    changed = {"src/tool.py": code.encode(), "src/tool.py.out": b"xx", ".venv/out": b""}
    assert site.files() == before | changed


FINDER = """
import importlib.util, sys

class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name in ("tool", "gone"):
            return importlib.util.spec_from_file_location(name, {!r} + name + "/__init__.py")

sys.meta_path.append(Finder)
"""


@pytest.mark.parametrize("install", ["path", "finder"])
def test_an_environment_outside_the_root_does_not_reach_the_real_files(site, install):
    old = b"raise SystemExit('the old code')"
    site.plant({"pyproject.toml": b"", "src/tool/__init__.py": old, "src/gone/__init__.py": old})
    venv.create(home := site.folder / "environment", symlinks=True)
    [packages] = home.glob("lib/*/site-packages")
    line = f"{site.root}/src" if install == "path" else "import __editable___tool_finder"
    (packages / "tool.pth").write_text(line)
    (packages / "__editable___tool_finder.py").write_text(FINDER.format(f"{site.root}/src/"))
    (site.folder / "sitecustomize.py").write_text("print('their own')")
    program = "import importlib.util, tool.new; print(importlib.util.find_spec('gone'))"
    before = site.files()
    with site.transaction() as tx:
        tx.write("src/tool/__init__.py", "")
        tx.write("src/tool/new.py", "open(__file__ + '.out', 'w')")
        if install == "path" or site.isolation == "copy":
            tx.delete("src/gone", recursive=True)
        done = tx.sh([home / "bin/python", "-Bc", program], env={"PYTHONPATH": str(site.folder)})
        assert done.stdout.startswith(b"their own\n") and site.files() == before
        assert done.stdout.endswith(b"None\n") != tx.exists("src/gone")
    assert "src/tool/new.py.out" in site.files()


def test_a_path_that_a_command_writes_into_text_names_the_root(site):
    with site.transaction() as tx:
        tx.sh('echo "$PWD/made" > where')
        tx.sh('echo 1 > "$(cat where)"')
        assert site.files() == {}
    assert site.files() == {"where": f"{site.root}/made\n".encode(), "made": b"1\n"}


def test_a_url_that_a_command_writes_names_the_root(site):
    code = "import pathlib; open('url', 'w').write(pathlib.Path.cwd().as_uri())"
    with site.transaction(root := site.root / "my project") as tx:
        tx.sh([sys.executable, "-Sc", code])
    assert (root / "url").read_text() == root.as_uri()


def test_a_binary_file_is_staged_as_it_was_written(site):
    written = site.run(r'printf "\000%s" "$PWD" | tee binary').stdout
    assert site.files() == {"binary": written}


@every_way
def test_a_failure_changes_nothing(site):
    site.plant({"a": b"1", "d/b": b"2"})
    with site.transaction() as tx:
        with pytest.raises(subprocess.CalledProcessError) as caught:
            tx.sh("echo 2 > a; mv d e; chmod 0 e; echo why >&2; exit 3")
        assert (caught.value.returncode, caught.value.stderr) == (3, b"why\n")
        assert tx.sh("rm a; kill -9 $$", check=False).returncode == -9
        with pytest.raises(FileNotFoundError, match="no-such-program"):
            tx.sh(["no-such-program"])
        assert tx.sh("cat a d/b; ls; echo > kept; exit 1", check=False).stdout == b"12a\nd\n"
    assert changes(tx) == {"kept": "add"}


def test_only_real_changes_that_are_not_excluded_are_staged(site, monkeypatch):
    monkeypatch.setattr(checkout, "GRAIN", 0)  # So that the files are cloned.
    site.plant({"same": b"1", "sly": b"2", "d/x.log": b"3", "d/y": b"4", "cache/z": b"5"})
    script = """
        cp same s && mv s same; touch -r sly t; printf 9 > sly; touch -r t sly; rm t
        rm -r d; mkfifo cache/pipe; rm cache/z; mkdir -p new/cache; echo > new/cache/a
    """
    with site.transaction() as tx:
        tx.sh(script, exclude=iter(["*.log", "cache/"]))
        assert tx.sh("find . -type f | sort").stdout == b"./cache/z\n./d/x.log\n./same\n./sly\n"
    assert changes(tx) == {"sly": "modify", "d/y": "delete"}
    assert planted(site.root).keys() == {"same", "sly", "d/x.log", "cache/z", "new"}


@pytest.mark.variants(quick=2, slow=None)
@every_way
def test_others_see_nothing_and_their_other_edits_survive(site):
    site.plant({"ours": b"1", "edited": b"2", "saved": b"3", "deleted": b"4", "read": b"5"})
    before, seen = site.files(), []

    def act():
        seen.append(site.files())
        site.plant({"edited": b"x", "temporary": b"y", "read": b"z", "created": b"c"})
        (site.root / "temporary").rename(site.root / "saved")
        (site.root / "deleted").unlink()

    with site.transaction() as tx:
        meanwhile(site, tx, "sed -i s/1/9/ ours; cat read > new", act)
        assert (seen, "new" in site.files()) == ([before], False)
    theirs = {"edited": b"x", "saved": b"y", "read": b"z", "created": b"c"}
    assert site.files() == theirs | {"ours": b"9", "new": b"5"}


def _swap(root):
    (root / "d").rename(root / "was")
    (root / "other").rename(root / "d")


def _edit_slyly(root):
    times = (root / "d/a").stat()
    (root / "d/a").write_text("x")
    os.utime(root / "d/a", ns=(times.st_atime_ns, times.st_mtime_ns))


CLASHES = {
    "edit": ("echo 2 >> d/a", _edit_slyly),
    "delete": ("sed -i s/1/2/ d/a", lambda root: (root / "d/a").unlink()),
    "delete_parent": ("sed -i s/1/2/ d/a", lambda root: shutil.rmtree(root / "d")),
    "create": ("echo 2 > d/new", lambda root: (root / "d/new").write_text("x")),
    "chmod": ("echo 2 > d/a", lambda root: (root / "d/a").chmod(0o600)),
    "swap_parent": ("echo 2 >> d/a", _swap),
    "edit_deleted": ("rm -r d", _edit_slyly),
    "edit_moved": ("mv d e", _edit_slyly),
    "delete_moved": ("mv d/a b", lambda root: (root / "d/a").unlink()),
    "delete_in_moved": ("mv d e", lambda root: (root / "d/a").unlink()),
    "add_to_deleted": ("rm -r d", lambda root: (root / "d/new").write_text("x")),
}


@pytest.mark.variants(quick=6, slow=8)
@pytest.mark.parametrize("when", ["running", "staged"])
@pytest.mark.parametrize("clash", CLASHES)
@every_way
def test_an_outside_change_of_the_same_file_is_a_conflict(site, clash, when):
    site.plant({"d/a": b"1", "other/a": b"7"})
    (script, act), theirs = CLASHES[clash], {}

    def interfere():
        act(site.root)
        theirs.update(exactly(site.root))

    if (clash, when) == ("chmod", "staged"):
        return  # The commit keeps the new mode, as it does for any write.
    with pytest.raises(so.ConflictError), site.transaction() as tx:
        if when == "running":
            meanwhile(site, tx, script, interfere)
        else:
            tx.sh(script)
            interfere()
    assert exactly(site.root) == theirs


@only("overlay")
def test_a_delete_in_a_directory_that_was_not_listed_in_time(site, monkeypatch):
    monkeypatch.setattr(outside.Outside, "_list", lambda self: None)
    site.plant({"d/a": b"1"})
    with pytest.raises(so.ConflictError), site.transaction() as tx:
        meanwhile(site, tx, "sed -i s/1/2/ d/a", (site.root / "d/a").unlink)
    assert site.files() == {}


def test_another_worker_on_the_draft_and_another_call(site):
    site.plant({"a": b"1"})
    with sync.open_store(site.root) as store:
        draft = store.draft("d")
        with pytest.raises(so.ConflictError), draft.transaction() as tx:
            write = lambda: draft.run(lambda other: other.write("a", "theirs"))  # noqa: E731
            meanwhile(site, site.equip(tx), "echo ours > a", write)
        assert draft.read("a") == b"theirs"
    for name in ("ready", "done"):
        (site.folder / name).unlink()
    with site.transaction() as tx, pytest.raises(so.ConflictError, match="another call"):
        meanwhile(site, tx, "echo ours > a; touch b", lambda: tx.write("a", "call"))
    assert site.files() == {"a": b"call"}


def test_a_crash_is_recovered_first(site):
    site.plant({"a": b"old"})
    crash(site.root, lambda tx: tx.write("a", "half"))
    with site.transaction() as tx:
        assert tx.sh("cat a").stdout == b"old"
        crash(site.root, lambda other: other.write("a", "half"))
        assert tx.sh("cat a").stdout == b"old"


def daemons(site):
    """A script that leaves two processes behind, and the file that names them and its shell."""
    pids = site.folder / "pids"
    script = f"touch a; (setsid sleep 99 & echo $! >> {pids}); sleep 99 & echo $! $$ >> {pids}"
    return script, pids


@every_way
def test_no_process_outlives_the_command(site):
    script, pids = daemons(site)
    site.run(script)
    assert (list(filter(is_alive, pids_in(pids, 3))), site.files()) == ([], {"a": b""})


@on_both_loops
@pytest.mark.variants(quick=3, slow=None)
@pytest.mark.parametrize("how", ["cancel", "rollback"])
async def test_a_cancellation_ends_it_and_stages_nothing(site, how):
    script, pids = daemons(site)

    async def run():
        with pytest.raises(so.TransactionClosedError):
            await tx.run_process(f"{script}; wait", isolation=site.isolation, check=False)

    async with so.transaction(site.root) as tx, anyio.create_task_group() as group:
        group.start_soon(run)
        found = await anyio.to_thread.run_sync(pids_in, pids, 3)
        if how == "cancel":
            group.cancel_scope.cancel()
        else:
            await tx.rollback()
    assert (list(filter(is_alive, found)), site.files()) == ([], {})


@pytest.mark.asyncio
async def test_commands_run_side_by_side_and_nothing_publishes_meanwhile(site):
    async def run(name, other):
        script = (
            f"touch {name} {site.folder}/{name}; until [ -e {site.folder}/{other} ]; do :; done"
        )
        await tx.run_process(script, isolation=site.isolation)

    async with so.transaction(site.root) as tx, anyio.create_task_group() as group:
        await tx.write("staged", "")
        group.start_soon(run, "a", "b")
        group.start_soon(run, "b", "a")
        await anyio.wait_all_tasks_blocked()
        await tx.publish()
        assert site.files().keys() == {"a", "b", "staged"}


@pytest.mark.variants(quick=2, slow=2)
@pytest.mark.parametrize("kill", [os.kill, os.killpg])
@every_way
def test_a_kill_of_the_caller_leaves_nothing(site, kill):
    script, pids = daemons(site)

    def work():
        os.setpgid(0, 0)
        site.run(f"{script}; wait")

    child = start(work)
    found = pids_in(pids, 3)
    kill(child, signal.SIGKILL)
    assert was_killed(child)
    wait_for(lambda: not any(map(is_alive, found)))
    with sync.open_store(site.root) as store:
        store.recover()
    assert (site.files(), os.listdir(site.tmp)) == ({}, [])
    assert str(site.folder) not in Path("/proc/self/mountinfo").read_text()


@pytest.mark.variants(quick=0, slow=1)
@every_way
def test_a_kill_at_any_moment_leaves_all_or_nothing(site):
    old = {f"d/{n}": b"old" for n in range(20)}
    new = {f"e/{n}": b"new" for n in range(20)}
    script, rounds = "sed -i s/old/new/ d/*; mv d e", amount(quick=6, campaign=60)
    site.plant(old)
    began = time.monotonic()
    assert not was_killed(start(lambda: site.run(script)))
    seconds = time.monotonic() - began
    for n in range(rounds):
        shutil.rmtree(site.root / "e", ignore_errors=True)
        site.plant(old)
        child = start(lambda: site.run(script))
        time.sleep(seconds * n / rounds)
        os.kill(child, signal.SIGKILL)
        was_killed(child)
        search = ["pgrep", "-f", f"supervisor.py [0-9]+ {child}$"]
        wait_for(lambda search=search: subprocess.run(search, capture_output=True).returncode)
        with sync.open_store(site.root) as store:
            store.recover()
            wait_for(lambda: store.gc() and not os.listdir(site.tmp))
        assert site.files() in (old, new)


@every_way
def test_odd_names_and_arguments_stay_text(site):
    (root := site.folder / "a,b:c d\n\\e").mkdir()
    with site.transaction(root) as tx:
        tx.sh(["touch", "$(echo x); *", f"{root}/absolute"])
        tx.sh('printenv PWD > "$PLACE/by variable"', env={"PLACE": str(root), "PWD": "/"})
        assert os.listdir(root) == [".saga"]
    assert planted(root).keys() == {"$(echo x); *", "absolute", "by variable"}
    assert (root / "by variable").read_text().endswith(f"/{root.name}\n")


def test_what_names_the_root_leads_to_the_commands_view(site):
    (alias := site.folder / "alias").symlink_to(site.root)
    (sibling := site.folder / "root 2").mkdir()
    (site.folder / "shared").write_text("s")
    links = {"in": f"{site.root}/a", "round": "../root/a", "out": "../shared"}
    site.plant({"a": b"", **links})
    with site.transaction() as tx:
        tx.sh(f'echo 1 >> in; echo 2 >> round; cat out >> {alias}/a; ln -s "$PWD/a" new; mv out o')
        tx.sh(["touch", f"{sibling}/real", f"{site.root}2"], cwd=alias)
        assert (site.root / "a").read_bytes() == b""
    links |= {"new": f"{site.root}/a", "o": links.pop("out")}
    assert planted(site.root) == {"a": b"1\n2\ns", **links}
    assert (os.listdir(sibling), (site.folder / "root2").exists()) == (["real"], True)


@pytest.mark.variants(quick=1, slow=None)
@every_way
def test_the_root_is_known_however_a_shell_spells_it(site):
    (root := site.folder / "a b/my root").mkdir(parents=True)
    (alias := site.folder / "alias").symlink_to(root)
    (site.folder / "up").symlink_to(top := site.folder)
    spellings = [rf"{top}/a\ b/my\ root", f'{top}/"a b"/"my root"', f"{top}/'a b/my root'", alias]
    spellings += [r"~/a\ b/my\ root", '"$HOME/a b/my root"', '"${HOME}"/a\\ b/"my root"']
    spellings += [f'"{top}/up/a b/my root"']
    script = "; ".join(f"touch {path}/{n}" for n, path in enumerate(spellings))
    with site.transaction(root) as tx:
        tx.sh(f"{script}; ln -s {alias}/0 link", env=os.environ | {"HOME": str(top)})
        assert os.listdir(root) == [".saga"]
    assert (planted(root).keys(), (root / "link").resolve()) == ({*"01234567", "link"}, root / "0")


@only("copy")
def test_the_path_of_the_copy_is_never_misread_by_a_shell(site, monkeypatch):
    (tmp := site.folder / "my tmp").mkdir()
    (site.folder / "my").touch()
    monkeypatch.setattr("tempfile.tempdir", str(tmp))
    with site.transaction() as tx:
        with pytest.raises(so.InvalidInputError, match="TMPDIR"):
            tx.sh(f"rm -f {site.root}/a")
        tx.sh(["touch", f"{site.root}/b"])
    assert (site.files(), (site.folder / "my").exists()) == ({"b": b""}, True)


@pytest.mark.variants(quick=2, slow=None)
@pytest.mark.parametrize("in_draft", [False, True], ids=["store", "draft"])
@every_way
def test_setuid_and_sticky_bits(site, in_draft):
    site.plant({"a": b"1", "b": b"2", "c": b"3"})
    for name in "abc":
        (site.root / name).chmod(0o4755)
    with sync.open_store(site.root, durable=False) as store:
        place = store.draft("d") if in_draft else store
        for script in ("mkdir -m 1777 shared", "chmod u-s a c; test -k shared"):
            with place.transaction() as tx:
                tx.write("c", script)
                site.equip(tx).sh(script)
        if in_draft:
            place.commit()
    modes = [stat.S_IMODE((site.root / name).stat().st_mode) for name in (*"abc", "shared")]
    assert modes == [0o755, 0o4755, 0o755, 0o1777]


@pytest.mark.parametrize("bit", ["u+s", "g+s"])
def test_what_is_setuid_for_another_does_not_become_so_for_root(site, bit):
    need_root()
    with pytest.raises(so.InvalidInputError, match="another owner"):
        site.run(f"echo > a; chown 123:456 a; chmod +x,{bit} a")
    assert site.files() == {}


@only("overlay")
def test_auto_goes_on_with_a_copy_and_says_so(site, caplog):
    with Mounts(site.folder) as mounts, site.transaction() as tx:
        (mounts.tmpfs(site.root / "mounted") / "a").write_text("1")
        with pytest.raises(so.UnsupportedError, match="mount below the root"):
            tx.sh("true")
        assert [tx.run_process("cat mounted/a | tee b").stdout for _ in range(2)] == [b"1", b"1"]
    [warning] = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert "mount below the root" in warning and "the real files" in warning


@only("overlay")
@pytest.mark.parametrize("kind", ["overlayfs", "ramfs"])
def test_a_temporary_directory_that_cannot_be_an_upper_layer(site, caplog, monkeypatch, kind):
    with Mounts(site.folder) as mounts:
        if kind == "ramfs":
            tmp = mounts.mount("mount", "-t", "ramfs", "ramfs", at=site.folder / kind)
        else:
            tmp = mounts.overlayfs(site.tmp)
        monkeypatch.setattr("tempfile.tempdir", str(tmp))
        site.plant({"d/a": b"1"})
        with site.transaction() as tx:
            tx.run_process("rm -r d; mkdir d; echo 2 > d/b")
    assert (site.files(), "TMPDIR" in caplog.text) == ({"d/b": b"2\n"}, True)


def test_the_temporary_directory_may_be_in_the_root(site, monkeypatch):
    site.plant({"tmp": None})
    monkeypatch.setattr("tempfile.tempdir", str(site.root / "tmp"))
    with site.transaction() as tx:
        tx.run_process("touch a", isolation="auto" if site.isolation == "overlay" else "copy")
        tx.run_process("touch b", isolation="auto" if site.isolation == "overlay" else "copy")
    assert planted(site.root) == {"tmp": None, "a": b"", "b": b""}


@pytest.mark.parametrize(
    ("script", "why"),
    [
        ("mkdir .saga; touch .saga/x", "reserved"),
        ("mkfifo pipe", "FIFO"),
        ("touch \"$(printf '\\377')\"", "UTF-8"),
        ("chmod 700 d", "keeps others out"),
    ],
)
@pytest.mark.variants(quick=4, slow=None)
def test_what_cannot_be_staged_is_refused_whole(site, script, why):
    site.plant({"d/a": b"1"})
    with site.transaction() as tx:
        with pytest.raises(so.InvalidInputError, match=why):
            tx.sh(f"rm d/a; {script}")
        assert tx.sh("ls -A . d").stdout == b".:\nd\n\nd:\na\n"
    assert changes(tx) == {}


@only("copy")
def test_limits_of_a_copy(site, monkeypatch):
    site.plant({"a": b"123"})
    with site.transaction() as tx:
        with pytest.raises(so.InvalidInputError, match="beside the copy"):
            tx.sh("mv a ../a")
        with pytest.raises(so.StorageError, match="TMPDIR"):
            tx.sh(f"find {site.tmp} -type f -delete")
        monkeypatch.setattr(limits, "COPY_BYTES", 2)
        with pytest.raises(so.InvalidInputError, match="too large"):
            tx.sh("true")
    assert site.files() == {"a": b"123"}


def test_a_build_tool_sees_which_file_is_newer(site):
    site.plant({"source": b"1"})
    is_stale = "[ source -nt target ] && echo stale || echo fresh"
    with sync.open_store(site.root) as store:
        for script, answer in [("cp source target", b"fresh\n"), ("echo > source", b"stale\n")]:
            with store.draft("d").transaction() as tx:
                site.equip(tx).sh(f"sleep 0.02; {script}")
                assert tx.sh(is_stale).stdout == answer
        with store.draft("d").transaction() as tx:
            assert site.equip(tx).sh(is_stale).stdout == b"stale\n"


def test_a_later_command_copies_only_what_differs(site):
    site.plant({"a": b"1", "b": b"2", "c": b"3"})
    with site.transaction() as tx:
        first = tx.sh("echo >> b; stat -c '%i %z' a b c").stdout.splitlines()
        tx.write("c", "4")
        second = tx.sh("stat -c '%i %z' a b c").stdout.splitlines()
    assert [one == other for one, other in zip(first, second, strict=True)] == [True, True, False]


@pytest.mark.variants(quick=2, slow=None)
@every_way
def test_what_a_command_does_not_touch_may_be_anything(site):
    site.plant({"secret": b"1", "closed/a": b"2", "d/inner/.saga/x": b"3", "d/inner/a": b"4"})
    site.plant({os.fsdecode(b"\xff"): b"5"})
    os.mkfifo(site.root / "pipe")
    for name in ("secret", "closed"):
        (site.root / name).chmod(0)
    with site.transaction() as tx:
        tx.sh("rm -r d; mkdir -m 700 new; touch new/a; mkdir -m 775 wide; chmod 500 new")
    assert changes(tx) == {"d/inner/a": "delete", "new/a": "add"}
    modes = [stat.S_IMODE((site.root / name).stat().st_mode) for name in ("new", "new/a", "wide")]
    assert (modes, (site.root / "d/inner/.saga/x").exists()) == ([0o700, 0o644, 0o775], True)


def test_what_is_renamed_keeps_its_owner(site):
    need_root()
    site.plant({"d/sub/a": b"1", "d/b": b"2", "d/gone": b"3"})
    subprocess.run(["chown", "-R", "123:456", site.root / "d"], check=True)
    rename = "import os; os.remove('d/gone'); os.rename('d', 'e'); os.rename('e/sub', 'top')"
    site.run([sys.executable, "-Sc", rename])
    assert site.files() == {"top/a": b"1", "e/b": b"2"}
    assert {(site.root / name).stat().st_uid for name in exactly(site.root)} == {123}


@only("copy")
def test_the_arguments_of_run_process(site):
    with site.transaction() as tx:
        assert tx.sh(["cat"], input=LARGE).stdout == LARGE
        assert tx.sh("true", input=LARGE).returncode == tx.sh("cat", input=b"").returncode == 0
        merged = tx.sh("echo 1; echo 2 >&2; touch a", stderr=subprocess.STDOUT, umask=0o77)
        assert (merged.stdout, merged.stderr) == (b"1\n2\n", None)
        assert tx.sh(["env"], env={"A": "b"}).stdout == b"A=b\n"
        for command, options in [
            ([], {}),
            (["a\0"], {}),
            (5, {}),
            ("true", {"cwd": ".."}),
            ("true", {"cwd": "/"}),
            ("true", {"input": "text"}),
            ("true", {"env": {"A": 1}}),
            ("true", {"isolation": "none"}),
        ]:
            with pytest.raises(so.InvalidInputError):
                tx.sh(command, **options)
        with pytest.raises(so.NotFoundError, match="cwd"):
            tx.sh("true", cwd="a")
    assert stat.S_IMODE((site.root / "a").stat().st_mode) == 0o600


def test_a_python_that_lacks_copy_file_range_copies_all_the_same(disk, monkeypatch):
    disk.fill({"a": (content := os.urandom(5000))})
    monkeypatch.delattr(os, "copy_file_range", raising=False)
    monkeypatch.setattr(checkout, "GRAIN", 0)
    monkeypatch.setattr(checkout, "_AT_ONCE", 2000)
    with sync.transaction(disk.root) as tx:
        assert tx.run_process(["cat", "a"], isolation="copy").stdout == content
    assert not tx.result.changes
