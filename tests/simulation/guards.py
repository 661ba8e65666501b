"""Takes one of the protocol's guards out, to show that the simulation would miss it."""

from unittest import mock

from saga_overlay._commit.claims import Claims
from saga_overlay_backends.fsspec._remote import Remote
from saga_overlay_backends.fsspec._session import RemoteSession
from saga_overlay_backends.fsspec._state import DATA, is_backup
from saga_overlay_backends.fsspec._writer import Writer

_GUARDS = {}


def names():
    return list(_GUARDS)


def without(name):
    owner, method, replacement = _GUARDS[name]
    original = getattr(owner, method)
    return mock.patch.object(owner, method, lambda *a, **k: replacement(original, *a, **k))


def _guard(name, owner, method):
    """Register a replacement for a method. It gets the original as its first argument."""
    return lambda replacement: _GUARDS.setdefault(name, (owner, method, replacement))


@_guard("grace-after-takeover", RemoteSession, "allow_for_late_writes")
def _compensate_at_once(original, session, until):
    original(session, 0.0)


@_guard("grace-after-unanswered-write", Writer, "account")
def _forget_the_write(original, writer, write_status):
    writer.quiet_at = 0.0


@_guard("lasting-abort", RemoteSession, "_delete_objects")
def _delete_every_verdict(original, session, *args, **kwargs):
    original(session, *args, **kwargs)
    session._remote.discard([session._state.verdict(0)])


@_guard("claim-rule", Claims, "acquire")
def _look_before_claiming(original, claims, wanted, send):
    obstacle = claims._look(claims.held.uncovered(wanted))
    with mock.patch.object(claims, "_look", lambda _: obstacle):
        return original(claims, wanted, send)


@_guard("verdict-deleted-last", RemoteSession, "finish")
def _delete_the_verdict_first(original, session, operations, *, committed, **kwargs):
    if committed:
        session._remote.discard([session._state.verdict(0)])
    return original(session, operations, committed=committed, **kwargs)


@_guard("journal-deleted-first", RemoteSession, "finish")
def _delete_the_claims_first(original, session, operations, *, committed, **kwargs):
    if not committed:
        backups = filter(is_backup, session._state.keys(DATA))
        session._remote.discard([*session._claims, *backups])
    return original(session, operations, committed=committed, **kwargs)


@_guard("lease-check", Remote, "write")
def _write_on_any_lease(original, remote, *args, fence=None, **kwargs):
    return original(remote, *args, **kwargs)


@_guard("nonce-check", Remote, "write")
def _take_any_write_for_ours(original, remote, key, request, landed, **kwargs):
    return original(remote, key, request, lambda: landed() or remote.head(key), **kwargs)


@_guard("read-after-lost-reply", Remote, "write")
def _take_no_write_for_ours(original, remote, key, request, landed, **kwargs):
    return original(remote, key, request, lambda: None, **kwargs)
