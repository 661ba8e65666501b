"""What a draft is, as a dictionary over a dictionary."""

from typing import NamedTuple


class Drafted(NamedTuple):
    #: ``None`` for a delete.
    data: bytes | None
    base: bytes | None = None
    appends: bool = False

    def over(self, stored):
        return (stored or b"") + self.data if self.appends else self.data


def shown(draft, files, path):
    return draft[path].over(files.get(path)) if path in draft else files.get(path)


def changed(draft, files, verb, path, data):
    """The draft after a write, an append or a delete."""
    old = draft.get(path)
    if verb == "append":
        old = old or Drafted(b"", appends=True)
        return draft | {path: old._replace(data=(old.data or b"") + data)}
    if verb == "delete" and shown(draft, files, path) is None:
        return draft
    base = files.get(path) if old is None or old.appends else old.base
    return draft | {path: Drafted(data, base)}


def settled(draft):
    """At the end of a transaction: to delete what the store never had is no change."""
    return {path: change for path, change in draft.items() if change != Drafted(None)}


def conflicts(draft, files):
    return sorted(p for p, c in draft.items() if not c.appends and files.get(p) != c.base)


def applied(draft, files):
    after = files | {path: shown(draft, files, path) for path in draft}
    return {path: data for path, data in after.items() if data is not None}
