"""The real git, as the judge of a diff."""

import os
import shutil
import stat
import subprocess
from pathlib import Path

from tests.support.mounts import lacking
from tests.support.trees import exactly


def as_git_sees(root):
    """The files and links below a root, with what git knows of their modes."""
    return {
        name: (stat.S_ISLNK(mode), bool(mode & 0o100), data)
        for name, (mode, data) in exactly(root).items()
        if data is not None
    }


def copy_of(root, copy):
    shutil.rmtree(copy, ignore_errors=True)
    return shutil.copytree(root, copy, symlinks=True, ignore=shutil.ignore_patterns(".saga"))


def applied(diff, folder):
    """Apply a diff to a folder, and return what git then sees there."""
    if shutil.which("git") is None:
        lacking("git")
    if diff:
        plain = {
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CEILING_DIRECTORIES": str(Path(folder).parent),
        }
        data = diff.encode() if isinstance(diff, str) else diff
        done = subprocess.run(
            ["git", "apply"], input=data, cwd=folder, env=os.environ | plain, capture_output=True
        )
        assert done.returncode == 0, (done.stderr, diff[:4000])
    return as_git_sees(folder)
