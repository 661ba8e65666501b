"""Looks at a store, and changes it, the way an outside program would."""

import hashlib
import os
import stat
from pathlib import Path


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def fill(root, files):
    for name, data in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return root


def exactly(root):
    """Every name below a root but ``.saga``, with its mode and content."""
    found = {}
    for directory, folders, files in os.walk(root):
        if ".saga" in folders and directory == str(root):
            folders.remove(".saga")
        for name in folders + files:
            path = Path(directory, name)
            mode = path.lstat().st_mode
            found[os.path.relpath(path, root)] = (
                mode,
                path.read_bytes() if stat.S_ISREG(mode) else _target(path),
            )
    return found


def plant(root, entries):
    """Make a tree in which ``bytes`` is a file, a ``str`` a link and ``None`` a directory."""
    root.mkdir(parents=True, exist_ok=True)
    for name, entry in entries.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if entry is None:
            path.mkdir(exist_ok=True)
        else:
            (path.symlink_to if isinstance(entry, str) else path.write_bytes)(entry)
    return root


def planted(root):
    """What :func:`plant` would take to make it. Only empty directories are named."""
    found = exactly(root)
    filled = {name.rpartition("/")[0] for name in found}
    return {
        name: data.decode() if stat.S_ISLNK(mode) else data
        for name, (mode, data) in found.items()
        if name not in filled
    }


def _target(path):
    return os.fsencode(os.readlink(path)) if path.is_symlink() else None


class Disk:
    def __init__(self, root):
        self.root = self.target = root
        root.mkdir(exist_ok=True)

    def fill(self, files):
        fill(self.root, files)

    def files(self):
        return {name: data for name, (_, data) in exactly(self.root).items() if data is not None}

    def leftovers(self):
        state = self.root / ".saga"
        names = exactly(state) if state.exists() else {}
        lasting = {
            ".gitignore",
            "recovery",
            *(n for n in names if n.startswith(("badge-", "clock-", "mark-"))),
        }
        return sorted(set(names) - lasting)

    def journal(self):
        (path,) = (self.root / ".saga").glob("*.journal")
        return path

    def read_kept(self, location):
        return Path(location).read_bytes()


class Memory:
    def __init__(self, backend):
        self.target = backend

    def fill(self, files):
        for name, data in files.items():
            self.target.put(name, data)

    def files(self):
        return self.target.files()

    def leftovers(self):
        return self.target.claimants()

    def read_kept(self, location):
        return self.target.kept[location]
