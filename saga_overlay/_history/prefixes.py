"""Where a snapshot's prefix leads, by the links that are committed."""

from __future__ import annotations

from saga_overlay._changes.following import from_inside
from saga_overlay._changes.spelling import Spelling
from saga_overlay._history.stillness import Again, until_still, visible_claimants, visible_journal
from saga_overlay._model.errors import InvalidInputError, link_in_path
from saga_overlay._model.links import StrayLinkError, follow
from saga_overlay._protocol import lifecycle
from saga_overlay._protocol.claims import Footprint
from saga_overlay.backend import Backend, Verdict


async def committed_prefix(backend: Backend, given: str, timeout: float, follows: bool) -> str:
    """Where a prefix leads by the committed links, as the storage spells that."""
    root = backend.local_root

    def target_of(path: str) -> str | None:
        name = Spelling(backend).of([path])[path]
        if (target := _committed_target(backend, name)) is not None and not follows:
            raise link_in_path(name)
        return from_inside(root, name, target)

    def resolve() -> str:
        real = given
        if backend.capabilities.links:
            try:
                real = follow(given, target_of, root=str(root) if root else None)
            except StrayLinkError as error:
                raise InvalidInputError(f"{error}; name a path inside the store") from None
        return Spelling(backend).of([real])[real]

    if given and (backend.capabilities.links or backend.fold is not None):
        return await until_still(backend, given, resolve, timeout)
    return given


def _committed_target(backend: Backend, path: str) -> str | None:
    """That of the link at a path, if there is one. It looks in the same order as a snapshot."""
    seen, wanted = backend.inspect([path], digest=False), Footprint(reads=[path])
    for claimant in visible_claimants(backend):
        if wanted.contested(Footprint.of(claimant)):
            journal, log = visible_journal(backend, claimant)
            verdict, operations = lifecycle.outcome(journal.verdicts), log.by_path.get(path, ())
            if verdict is not Verdict.COMMIT and any(
                o.before.link or o.after.link for o in operations
            ):
                if verdict is Verdict.ASK:
                    raise Again("it may or may not have committed", claimant)
                return operations[0].before.link
    if backend.inspect([path], digest=False)[path].link != seen[path].link:
        raise Again(f"{path!r} changed")
    return seen[path].link
