"""Decides what becomes of a source's symbolic links. None is followed out of the source."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Final

from msgspec.structs import replace

from saga_overlay._changes.refusals import too_many_files
from saga_overlay._model import limits
from saga_overlay._model.errors import InvalidInputError
from saga_overlay._model.links import LinkPolicy, StrayLinkError, follow
from saga_overlay._model.paths import ancestors, check_path, join, with_ancestors
from saga_overlay._overlay.source import Overlay, SourceFile, heading
from saga_overlay._overlay.tree import Tree
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.backend import link_entry

#: Begins what is hashed for a source with links. No file's heading can begin so.
_HAS_LINKS: Final = b"\xff" * 8
_KEEP_OR_SKIP: Final = "exclude it, or choose links='keep' or links='skip' (--links)"


def apply_policy(overlay: Overlay, policy: LinkPolicy, monitor: Monitor) -> Overlay:
    """For an overlay that has just been read, and so has only its regular files. Blocks."""
    overlay, tree = dataclasses.replace(overlay, links=policy), overlay.tree
    if not tree.links:
        return overlay
    if policy == "refuse":
        raise _refusal(overlay, min(tree.links), "is not allowed", "exclude it, or change links")
    if policy == "skip":
        bare = Tree(tree.files, tree.directories, sorted([*tree.skipped, *tree.links]))
        return dataclasses.replace(overlay, tree=bare)
    if policy == "follow":
        copied = with_copies(overlay)
        return dataclasses.replace(copied, digest=_digest_of_files(copied, monitor))
    if policy == "auto":
        resolve = _resolver(overlay)
        skipped = set(tree.skipped)
        for path in monitor.watch(tree.links):
            # In the target that name may be a secret, or a repository.
            names = [real := resolve(path), *ancestors(real)]
            if any(name in skipped or _is_excluded(overlay, name, real) for name in names[:-1]):
                raise _refusal(overlay, path, "leads to what is excluded", _KEEP_OR_SKIP)
    whole, links = hashlib.sha256(_HAS_LINKS + overlay.digest.encode()), []
    for path, target in sorted(tree.links.items()):
        entry = link_entry(target)
        assert entry.sha256 is not None
        whole.update(heading(path, entry.size) + target.encode())
        links.append(SourceFile(path, entry.sha256, entry.size, None, target))
    return dataclasses.replace(overlay, files=[*overlay.files, *links], digest=whole.hexdigest())


def with_copies(overlay: Overlay) -> Overlay:
    """With a copy of what each link leads to in its place. The digest stays."""
    tree = overlay.tree
    files = {file.path: file for file in overlay.files if file.link is None}
    copies, directories, size = list[SourceFile](), list[str](), 0
    most = max(limits.ARCHIVE_BYTES, 10 * sum(file.size for file in files.values()))
    for path, real in _aliases(overlay):
        if real in files:
            copies.append(replace(files[real], path=path, original=real))
            size += files[real].size
        else:
            directories.append(path)
        if len(copies) + len(directories) + len(files) > limits.FILES:
            raise too_many_files()
        if size > most:
            raise InvalidInputError(
                f"copies of the links in {overlay.origin.name!r} would take more than "
                f"{most:,} bytes; exclude some of them"
            )
    everything = sorted([*files.values(), *copies], key=lambda file: file.path)
    names = [file.path for file in everything]
    tree = Tree(names, sorted([*tree.directories, *directories]), tree.skipped)
    return dataclasses.replace(overlay, tree=tree, files=everything)


def loose_ends(overlay: Overlay) -> list[str]:
    """Where dangling links end. If the target has a link there, they could lead out."""
    if overlay.links != "auto" or not overlay.tree.links:
        return []
    tree = overlay.tree
    return sorted(set(map(_resolver(overlay), tree.links)) - {"", *tree.files, *tree.directories})


def _is_excluded(overlay: Overlay, name: str, end: str) -> bool:
    return overlay.excludes.match(name, directory=name != end)


def check_routed(overlay: Overlay, targets: Mapping[str, SourceFile]) -> None:
    """A function has placed each file by itself, so a link may have been parted from its target."""
    links = {path: file.link for path, file in targets.items() if file.link is not None}
    directories, resolve = with_ancestors(targets) - targets.keys(), _resolver(overlay)
    files = set(overlay.tree.files)
    for path in links:
        meant = resolve(targets[path].path)
        try:
            real = follow(path, links.get, is_directory=directories.__contains__)
        except StrayLinkError:
            real = None
        if meant in files:
            is_right = real is not None and real in targets and targets[real].path == meant
        else:
            is_right = real in directories
        if not is_right:
            why = f"would not lead to {meant or '.'!r} from {path!r}, where into puts it"
            raise _refusal(overlay, targets[path].path, why, _KEEP_OR_SKIP)


def _resolver(overlay: Overlay) -> Callable[[str], str]:
    links, is_directory = overlay.tree.links, set(overlay.tree.directories).__contains__

    def resolve(link: str) -> str:
        try:
            return follow(link, links.get, is_directory=is_directory)
        except StrayLinkError as error:
            why = error.why.replace("the root", "the source")
            raise _refusal(overlay, error.link, why, _KEEP_OR_SKIP) from None

    return resolve


def _aliases(overlay: Overlay) -> Iterator[tuple[str, str]]:
    """Each path that only a link leads to, with the file or directory that it means."""
    tree, resolve = overlay.tree, _resolver(overlay)
    files = set(tree.files)
    children: dict[str, list[str]] = {path: [] for path in ("", *tree.directories)}
    for path in (*tree.files, *tree.directories, *tree.links):
        parent, _, name = path.rpartition("/")
        children[parent].append(name)
    queue: list[tuple[str, str, tuple[str, ...]]] = [(link, link, ()) for link in tree.links]
    while queue:
        path, real, passed = queue.pop()
        if real in tree.links:
            link, real = real, resolve(real)
            if link in passed or not (real in files or real in children):
                why = "leads in a circle" if link in passed else "leads to nothing in the source"
                advice = "exclude it, or choose links='skip' (--links)"
                raise _refusal(overlay, link, f"{why}, so it cannot be copied", advice)
            passed += (link,)
        if not overlay.excludes.match(check_path(path), directory=real in children):
            yield path, real
            queue += [(join(path, n), join(real, n), passed) for n in children.get(real, ())]


def _digest_of_files(overlay: Overlay, monitor: Monitor) -> str:
    whole = hashlib.sha256()
    for file in overlay.files:
        whole.update(heading(file.path, file.size))
        for chunk in monitor.watch(overlay.content(file)):
            whole.update(chunk)
    return whole.hexdigest()


def _refusal(overlay: Overlay, link: str, why: str, advice: str) -> InvalidInputError:
    source, target = overlay.origin.name, overlay.tree.links[link][:200]
    return InvalidInputError(f"the link {link!r} -> {target!r} of {source!r} {why}; {advice}")
