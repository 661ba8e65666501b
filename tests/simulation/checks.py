"""The promises, as checks of a schedule that has ended. Each yields what it finds broken."""

import fnmatch
import itertools
import re
from typing import NamedTuple

import saga_overlay as so
from saga_overlay._protocol.history import traces
from saga_overlay._protocol.log import BranchLog
from saga_overlay._protocol.records import Batch, decode_history
from saga_overlay_backends.fsspec._memo import NONCE, Memo
from tests.support import draft_model

_CACHE = "/.saga/open/cache-"

_CHANGES = ("write", "append", "delete")
#: In the model, the draft and the keys are among the files.
_DRAFT, _KEY = "the draft", "the key "


class _Commit(NamedTuple):
    id: str
    began: float
    ended: float
    calls: list

    def changes(self, path):
        return any(verb in _CHANGES and name == path for verb, name, _ in self.calls)


def is_litter(key):
    """Marks, badges and the clock are meant to stay."""
    lasting = "/.saga/marks/", "/.saga/badges/", "/.saga/clock/", _CACHE
    return "/.saga/" in key and not any(folder in key for folder in lasting)


def violations(scenario, ledger, bucket):
    if ledger.objects is None:
        yield f"the last recovery failed: {ledger.errors[-1:]}"
        return
    yield from _nothing_is_left(ledger, bucket)
    yield from _errors_are_typed(ledger)
    if scenario.regime == "lawless":
        return
    yield from ledger.violations
    yield from _history_can_be_undone(ledger)
    outcomes = [list(_possible_outcomes(attempt, ledger)) for attempt in ledger.attempts]
    for attempt, possible in zip(ledger.attempts, outcomes, strict=True):
        if not possible:
            yield f"the accounts of {attempt.id} disagree: {list(_accounts(attempt, ledger))}"
            return
    excused = _excused_paths(scenario, ledger)
    final = {key: found.data for key, found in ledger.objects.items() if "/.saga/" not in key}
    choices = ([commit for commit in choice if commit] for choice in itertools.product(*outcomes))
    histories = [c for c in choices if _is_serial(c, scenario.files, final, excused)]
    if not histories:
        yield f"no serial order of the committed transactions gives their reads and {final}"
    elif ledger.outside and all(found := [_destroyed(h, ledger, bucket) for h in histories]):
        yield found[0]
    if scenario.regime == "slipped-write":
        for path in excused & scenario.files.keys():
            if not _survives(scenario.files[path], ledger):
                yield f"the old {path} is gone"


def _nothing_is_left(ledger, bucket):
    if unresolved := ledger.reports[-1].unresolved:
        failures = [failure.message for p in unresolved for failure in p.recovery.rollback_failures]
        yield f"the last recovery could not settle {unresolved[0].id}: {failures or unresolved}"
    elif pending := [key for key in ledger.objects if "/.saga/open/" in key and _CACHE not in key]:
        yield f"still pending after the last recovery: {pending}"
    elif litter := list(filter(is_litter, bucket.objects)):
        yield f"still there after gc: {litter}"


def _errors_are_typed(ledger):
    """The engine wraps a backend's stray exception, such as a ``KeyError``, in ``StorageError``."""
    for error in ledger.errors:
        if str(error).startswith("the storage failed: "):
            yield f"a stray exception: {error.__cause__!r}"
        is_late = re.search("has been committed or dropped|has no change to", str(error))
        refusal = so.InvalidInputError | so.NotFoundError | so.UnsupportedError
        if isinstance(error, refusal) and not is_late:
            yield f"a valid program was refused: {error}"
        if isinstance(error, so.RecoveryRequiredError):
            for failure in error.recovery.rollback_failures:
                if failure.type in ("KeyError", "AssertionError", "TypeError", "AttributeError"):
                    yield f"a stray exception: {failure}"
        if isinstance(error, so.RollbackError) and error.recovery.location is None:
            yield f"no artifact was saved for {error.recovery.transaction_id}"


def _history_can_be_undone(ledger):
    for key, found in ledger.objects.items():
        store, _, name = key.partition("/.saga/history/")
        if not name:
            continue
        entry = decode_history(found.data.partition(b"\n")[2])
        for trace in traces(BranchLog([Batch(operations=entry.operations)])):
            base = trace.holder and Memo.of(trace.holder).base
            if base and not fnmatch.filter(
                ledger.objects, f"{store}/.saga/data/{entry.id}.{base.name}"
            ):
                yield f"the history of {entry.id} has lost its backup of {trace.path}"


def _accounts(attempt, ledger):
    """Whether a transaction committed, according to each who has a say."""
    yield from attempt.told
    if not any(_ways_to_commit(attempt)):
        yield "its program", False
    if attempt.final is not None:
        yield "its payment", ledger.service.get(attempt.final, [])[:1] == ["pay"]
    for key, process in attempt.steps.items():
        told = ledger.service.get(key, [])
        if "release" in told:
            yield f"the compensation of {key}", False
        # An action that ran after a recoverer's compensation has only its owner to undo it.
        if told[-1:] == ["reserve"] and not (process.dead and "release" in told):
            yield f"the effect of {key}", True
    calls = [call for turn in attempt.turns for call in turn.calls]
    written = {path[0] for path in _written(calls) if attempt.undoable}
    for store in sorted(written | {store for store, id in ledger.history if id == attempt.id}):
        yield f"the history of {store}", (store, attempt.id) in ledger.history


def _written(calls):
    """The paths that end with another file than they began with. One may move away and back."""
    origins = {}
    for verb, path, value in calls:
        if verb == "move":
            origins[path] = origins.get(value, value)
        elif verb in _CHANGES:
            origins[path] = None if verb == "delete" else "new content"
    return [path for path, origin in origins.items() if origin not in (None, path)]


def _ways_to_commit(attempt):
    """Each list of turns that a commit could consist of."""

    def ways(turns):
        if not turns:
            return
        turn, *rest = turns
        if turn.asks == "commit":
            yield [turn]
        if turn.asks == "detach":
            yield from ([turn, *way] for way in ways(rest))

    return ways(attempt.turns)


def _possible_outcomes(attempt, ledger):
    """Each is a commit, or ``None`` for a rollback."""
    said = {committed for _, committed in _accounts(attempt, ledger)}
    if False not in said:
        for turns in _ways_to_commit(attempt):
            calls = [call for turn in turns for call in turn.calls]
            yield _Commit(attempt.id, attempt.began, attempt.ended, calls)
    if True not in said:
        yield None


def _excused_paths(scenario, ledger):
    """Those that an outside writer changed, or that a woken owner has asked a person to look at."""
    paths = {ledger.outside[0]} if ledger.outside else set()
    for error in ledger.errors if scenario.regime == "slipped-write" else ():
        if isinstance(error, so.RollbackError):
            failures = error.recovery.rollback_failures
            names = {failure.target for failure in failures if "may have landed" in failure.message}
            places = [b.destination for b in error.recovery.backups if b.target in names]
            paths |= {place.removeprefix("sim://") for place in places}
    return paths


def _is_serial(commits, files, final, excused):
    """Whether they can run one by one, none before another that ended before it began."""
    if not commits:
        paths = {path for path in {*files, *final} - excused if not path.startswith(_KEY)}
        return all(files.get(path) == final.get(path) for path in paths)
    for first in commits:
        rest = [commit for commit in commits if commit is not first]
        if all(other.ended >= first.began for other in rest):
            after = _replay(first, files, excused)
            if after is not None and _is_serial(rest, after, final, excused):
                return True
    return False


def _replay(commit, files, excused):
    """The files after a transaction, or ``None`` if it would have read something else."""
    files = dict(files)
    draft = files.pop(_DRAFT, {})
    for verb, path, value in commit.calls:
        if verb == "key":
            if files.setdefault(_KEY + path, commit.id) != commit.id:
                return None
        elif verb in ("apply", "force", "discard"):
            chosen = {name: change for name, change in draft.items() if name.startswith(path)}
            if verb == "apply" and draft_model.conflicts(chosen, files):
                return None
            files = files if verb == "discard" else draft_model.applied(chosen, files)
            draft = {name: change for name, change in draft.items() if name not in chosen}
        elif path.startswith("D/") and verb in _CHANGES:
            draft = draft_model.changed(draft, files, verb, f"A{path[1:]}", value)
        elif path.startswith("D/"):
            if draft_model.shown(draft, files, f"A{path[1:]}") != value:
                return None
        elif verb == "write":
            files[path] = value
        elif verb == "append":
            files[path] = files.get(path, b"") + value
        elif verb == "delete":
            files.pop(path, None)
        elif (verb == "read" and path not in excused and files.get(path) != value) or (
            verb == "list" and ({p for p in files if p.startswith(path)} ^ {*value}) - excused
        ):
            return None
    return files | {_DRAFT: draft} if (draft := draft_model.settled(draft)) else files


def _destroyed(committed, ledger, bucket):
    """An outside write must survive, and so must what a rolled-back transaction found there."""
    path, data, time = ledger.outside
    if any(attempt.changes(path) and attempt.ended >= time for attempt in committed):
        return None
    if not _survives(data, ledger):
        return f"the outside write to {path} is gone"
    changes = [(old, new) for key, old, new in bucket.changes if key == path]
    displaced = next(old for old, new in changes if new and new.data == data)
    if (writer := _writer(displaced)) and all(attempt.id != writer for attempt in committed):
        base = next(old for old, new in changes if _writer(new) == writer)
        if base is not None and not _survives(base.data, ledger):
            return f"the version of {path} that {writer} displaced is gone"
    return None


def _writer(found):
    return found and found.stat.attributes.metadata.get(NONCE, "").partition("-")[0]


def _survives(data, ledger):
    return any(
        data in found.data
        for key, found in ledger.objects.items()
        if "/.saga/" not in key or "/.saga/kept/" in key
    )
