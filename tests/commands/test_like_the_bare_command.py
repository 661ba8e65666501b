"""What is committed equals what the bare command leaves in a copy of the tree."""

import functools
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from saga_overlay import sync
from tests.commands.support import every_way
from tests.support.mounts import lacking
from tests.support.tiers import SEED, amount
from tests.support.trees import exactly, plant

PROJECT = Path(__file__).parents[2]
WHEN = "2020-01-01T00:00:00Z"
ENV = {
    **{f"GIT_{who}_DATE": WHEN for who in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{who}_{what}": "a" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")},
    "GIT_CONFIG_GLOBAL": os.devnull,
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "npm_config_update_notifier": "false",
}
HISTORY = """
git init -qb main . && git add -A && git commit -qm one && git checkout -qb other
git rm -qr src/_model && git mv notes.txt moved.txt && echo x > src/_model && chmod +x Makefile
git add -A && git commit -qm two && git checkout -q main
tar cf ../src.tar src latest empty
(cd ../wheel && python3 -m zipfile -c ../demo-1-py3-none-any.whl *)
tar czf ../left.tgz -C .. package
"""
COMMANDS = {
    "ruff": "ruff format --no-cache --line-length 60 .",
    "sed": "sed -i s/import/IMPORT/ src/_model/*.py",
    "checkout": "git checkout -q other",
    "commit": "echo more >> notes.txt && git commit -qam three && git gc -q",
    "pip": "python3 -m pip install -q --no-index --no-compile --target lib $UP/demo-1-*.whl",
    "npm": "npm install --offline --no-audit --no-fund --no-save --cache $UP/npm $UP/left.tgz",
    "tar": "mkdir out && tar xf $UP/src.tar -C out && tar xf $UP/src.tar",
    "make": "make -s",
    "rm": "rm -r src .git empty",
    "mv": "mv src lib && mv notes.txt lib/_model && mv latest empty",
}
#: These hold inode numbers and times, or the place where they were made.
UNSTABLE = (".git/index", "node_modules/.package-lock.json")


def checkout(site, env):
    shutil.copytree(PROJECT / "saga_overlay/_model", site.root / "src/_model", ignore=_caches)
    rules = b"build/all: notes.txt\n\tmkdir -p build && cp $< $@ && ln -s all build/it\n"
    site.plant({"notes.txt": b"n\n", "latest": "notes.txt", "empty": None, "Makefile": rules})
    site.plant({"package.json": b'{"name": "app"}'})
    others = {
        "package/package.json": b'{"name": "left", "version": "1.0.0", "bin": "pad.js"}',
        "package/pad.js": b"#!/usr/bin/env node\n",
        "wheel/demo/__init__.py": b"",
        "wheel/demo-1.dist-info/METADATA": b"Metadata-Version: 2.1\nName: demo\nVersion: 1\n",
        "wheel/demo-1.dist-info/WHEEL": b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
        "wheel/demo-1.dist-info/RECORD": b"",
    }
    plant(site.folder, others)
    subprocess.run(["sh", "-ec", HISTORY], cwd=site.root, env=env, check=True)


def _caches(directory, names):
    return ["__pycache__"]


@pytest.mark.variants(quick=2, slow=4)
@pytest.mark.parametrize("name", COMMANDS)
@every_way
def test_real_commands(site, name):
    env = os.environ | ENV | {"UP": str(site.folder)}
    env["PATH"] = f"{sys.prefix}/bin:{env['PATH']}"
    for tool in {"git", name} & {"git", "ruff", "npm", "make"}:
        if not shutil.which(tool, path=env["PATH"]):
            lacking(tool)
    if site.is_plain:
        env["PYTHONPATH"] = str(Path(pytest.__file__).parents[1])  # Has pip.
    checkout(site, env)
    before = exactly(site.root)
    bare = shutil.copytree(site.root, site.folder / "bare/root", symlinks=True)
    subprocess.run(COMMANDS[name], shell=True, cwd=bare, env=env, check=True)
    site.run(COMMANDS[name], env=env, stderr=None)
    ours, theirs = exactly(site.root), exactly(bare)
    assert ours != before
    assert ours.keys() == theirs.keys()
    assert [path for path in ours if ours[path] != theirs[path] and path not in UNSTABLE] == []
    if ".git" in ours:
        status = ["git", "status", "--porcelain", "--branch"]
        assert len({subprocess.check_output(status, cwd=at) for at in (site.root, bare)}) == 1


def script(dice):
    """Many of its lines fail, and must fail alike."""

    def line():
        a, b = ("/".join(dice.choices("abc", k=dice.choice([1, 1, 2, 2, 3]))) for _ in range(2))
        text, bits = dice.randint(0, 3), dice.choice([600, 640, 755, 644])
        lines = [f"echo {text} >> {a}", f"echo {text} > {a}", f"mkdir -p {a}", f"mkdir -p {a}"]
        lines += [f"rm {a}", f"rm -r {a}", f"mv -T {a} {b}", f"mv -T {a} {b}", f"touch {a}"]
        lines += [f"[ -f {a} ] && chmod {bits} {a}", f"[ -f {a} ] && sed -i s/1/2/ {a}"]
        lines += [f"[ -e {b} ] || cp -r {a} copy && mv copy {b}; rm -rf copy"]
        return dice.choice([*lines, f"ln -s nowhere/{text} {a}"])

    return "\n".join([*(line() for _ in range(dice.randint(3, 14))), "true"])


#: What a command sees.
SHOW = (
    "find . -mindepth 1 -printf '%p %y %m %l\\n' | sort; "
    "find . -type f | sort | xargs -r tail -vn99"
)


@pytest.mark.variants(quick=2, slow=2)
@pytest.mark.parametrize("seed", range(SEED, SEED + amount(quick=2, campaign=20)))
@pytest.mark.parametrize("target", ["store", "draft"])
@every_way
def test_random_scripts(site, target, seed):
    (bare := site.folder / "bare").mkdir()
    dice = random.Random(f"{seed}{target}")

    def both(text, run):
        expected = subprocess.run(f"{SHOW}\n{text}", shell=True, cwd=bare, capture_output=True)
        assert run(f"{SHOW}\n{text}").stdout == expected.stdout

    plain = functools.partial(subprocess.run, shell=True, cwd=site.root, capture_output=True)
    for _ in range(3):
        both(script(dice), plain)
    with sync.open_store(site.root, durable=False) as store:
        for _ in range(2):
            place = store if target == "store" else store.draft("d")
            for _ in range(2):
                with place.transaction() as tx:
                    for _ in range(3):
                        if dice.random() < 0.3:
                            with pytest.raises(subprocess.CalledProcessError):
                                site.equip(tx).sh(script(dice) + "; false")
                        both(script(dice), site.equip(tx).sh)
            if target == "draft":
                place.commit()
            assert exactly(site.root) == exactly(bare)
