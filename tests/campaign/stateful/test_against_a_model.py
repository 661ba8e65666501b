"""Transactions take turns with outsiders, faults, crashes, recovery and undo."""

import contextlib
import sys

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import saga_overlay as so
from saga_overlay._recovery import branch_resolver
from saga_overlay_backends.local import _system
from tests.campaign.effort import SEED, amount
from tests.campaign.stateful.bench import Bench, perform
from tests.campaign.stateful.dictionary import MISSING, Story, below, present, top
from tests.support.reports import report_of
from tests.support.trees import exactly


def sometimes(*parts):
    return st.sampled_from([False, False, True]).flatmap(
        lambda now: st.tuples(*parts) if now else st.none()
    )


PATHS = ["a", "b", "c", "d/a", "d/b", "d/e/a"]
paths = st.sampled_from(PATHS)
FOLDERS = ["d", "d/e", "f"]
folders = st.sampled_from(FOLDERS)
data = st.sampled_from([b"x", b"xy", b"y", b""])
calls = st.one_of(
    st.tuples(st.just("write"), paths, data),
    st.tuples(st.just("append"), paths, data),
    st.tuples(st.sampled_from(["read", "delete"]), paths),
    st.tuples(st.just("move"), paths, paths).filter(lambda call: call[1] != call[2]),
    st.tuples(st.just("read"), paths) | st.tuples(st.just("list"), st.sampled_from(["", "d"])),
    st.tuples(st.just("delete_folder"), folders)
    | st.tuples(st.just("move_folder"), folders, folders),
)
#: Which write fails, whether it takes effect first, and whether the process dies there.
faults = sometimes(st.sampled_from(range(30)), st.booleans(), st.booleans())
#: Where an outsider writes, unless there is a published file to go for, and how.
meddling = sometimes(paths, st.sampled_from(["edit", "replace", "delete"]))
scripts = st.lists(calls, min_size=1, max_size=6)
endings = st.sampled_from(["commit", "rollback", "raise", "crash", "publish"])
lanes = st.sampled_from(range(3))


class Stores(RuleBasedStateMachine):
    """Up to three transactions are open. Two share a store, and the third has its own."""

    def __init__(self, bench):
        super().__init__()
        self.bench, self.storage, self.count = bench, bench.storage, bench.count
        self.store, self.other = bench.stores
        #: The committed files.
        self.files = {}
        #: By lane: the story, the block, the transaction, and the tree when it began.
        self.open = {}
        self.dead, self.ended, self.history = [], [], []

    @initialize(files=st.dictionaries(paths, data, min_size=2), script=scripts)
    def start(self, files, script):
        self.storage.fill(files)
        self.files = dict(files)
        self.work(0, True, script, None, "commit", None)

    @rule(
        lane=lanes,
        undoable=st.booleans(),
        script=scripts,
        meddling=meddling,
        then=st.sampled_from(["publish", "commit", "book", "wait", "send", "jam", "publish"]),
        fault=faults,
    )
    def work(self, lane, undoable, script, meddling, then, fault):
        if lane not in self.open:
            self.begin(lane, undoable)
        story, _, tx, _ = self.open[lane]
        try:
            for call in script:
                self.call(story, tx, *call)
        except (so.ConflictError, so.RecoveryRequiredError) as error:
            return self.judge(lane, self.leave(lane, error), fired=False, asked_for=False)
        self.outsider(meddling)
        return None if then == "wait" else self.advance(lane, then, fault)

    @rule(lane=lanes, path=paths, script=scripts, theirs=scripts)
    def race(self, lane, path, script, theirs):
        """What one has read, another changes and commits first."""
        self.work(lane, False, [("read", path), *script], None, "wait", None)
        self.the_store_is_as_the_model_says()
        self.work((lane + 1) % 3, False, [*theirs, ("append", path, b"z")], None, "commit", None)
        self.the_store_is_as_the_model_says()
        if lane in self.open:
            self.advance(lane, "commit", None)

    @rule(
        lane=lanes,
        script=scripts,
        path=paths,
        how=st.sampled_from(["edit", "replace"]),
        then=endings,
        fault=faults,
    )
    def contest(self, lane, script, path, how, then, fault):
        """What one has published, an outsider writes over."""
        self.work(lane, True, script, None, "publish", None)
        self.the_store_is_as_the_model_says()
        if lane in self.open:
            self.go_on(sorted(self.open).index(lane), (path, how), then, fault)

    @precondition(lambda self: self.open)
    @rule(pick=lanes, meddling=meddling, then=endings, fault=faults)
    def go_on(self, pick, meddling, then, fault):
        self.outsider(meddling)
        lane = sorted(self.open)[pick % len(self.open)]
        self.advance(lane, then, (0, False, True) if then == "crash" else fault)

    @precondition(lambda self: self.dead)
    @rule(
        meddling=meddling, resolve=st.sampled_from([None, "restore", "keep-current"]), fault=faults
    )
    def recover(self, meddling, resolve, fault):
        self.outsider(meddling)
        report = None
        with (
            self.bench.failing(fault) as hook,
            contextlib.suppress(*[so.StorageError] * bool(fault)),
        ):
            report = report_of(self.other, resolve=resolve)
        found, kept = self.storage.files(), self.bench.kept()
        for story in self.dead:
            for path, base in story.contested.items() if not story.committed else ():
                theirs = self.files.get(path)
                if found.get(path) != theirs:
                    assert resolve == "restore" and theirs in kept, "their version is destroyed"
                    self.files = present(self.files | {path: base})
            for path, base in (
                story.displaced.items() if report and story.id in report.rolled_back else ()
            ):
                copies = filter(None, [found.get(path), *kept])
                assert not base or any(copy.startswith(base) for copy in copies), (
                    "the old version is destroyed"
                )
        if not hook.fired:
            stuck = {pending.id for pending in report.unresolved}
            assert stuck <= {story.id for story in self.dead if story.contested}
            assert not (stuck and resolve == "keep-current")
            assert set(report.committed) == {story.id for story in self.dead if story.committed}
        self.count("recoveries")

    @precondition(lambda self: self.history)
    @rule(age=st.sampled_from([0, 0, 1, 2]), fault=faults)
    def undo(self, age, fault):
        earlier = self.history[-1 - age % len(self.history)]
        story = Story(undoable=True, calls=[("undo", (earlier,), None)], tops=earlier.tops - {""})
        story.folders, error, events = set(FOLDERS), None, []
        self.meet(story)
        try:
            with self.bench.failing(fault) as hook:
                self.other.undo(earlier.id, wait_timeout=0, on_event=events.append)
        except so.SagaError as caught:
            error = caught
        story.id = next((e.transaction_id for e in events if e.transaction_id != earlier.id), None)
        as_left = all(
            self.files.get(p) == earlier.after.files.get(p) for p in earlier.after.written
        )
        if isinstance(error, so.InvalidInputError):
            assert earlier.steps
        elif error is not None and not hook.fired:
            assert not as_left or story.is_disturbed(), error
        assert not (earlier.steps and error is None)
        self.conclude(story, error, returned=error is None)
        self.count("undos" if story.committed else "undos that failed or were refused")

    @precondition(lambda self: len(self.history) > 2)
    @rule()
    def collect(self):
        gone = self.store.gc(keep_last=1).history
        assert not {story.id for story in self.dead} & set(gone)
        self.history = [story for story in self.history if story.id not in gone]

    @invariant()
    def the_store_is_as_the_model_says(self):
        pending = {item.id: item.state for item in self.store.pending()}
        self.ended += [story for story in self.dead if story.id not in pending]
        self.dead = [story for story in self.dead if story.id in pending]
        self.check_files()
        self.check_snapshot("in-doubt" in pending.values())
        for story in self.ended:
            effects = {step for step, id in self.bench.effects if id == story.id}
            assert effects == (story.steps if story.committed else set())
        listed = {commit.id for commit in self.store.history()}
        assert listed >= {story.id for story in self.history if story not in self.dead}
        assert not listed & {story.id for story in self.ended if not story.committed}
        self.count("steps")

    def check_files(self):
        found, expected = self.storage.files(), dict(self.files)
        for story, *_ in self.open.values():
            for path in story.after.written - story.contested.keys():
                expected[path] = story.after.files.get(path)
        for story in self.dead:
            for path in () if story.committed else self.held_by(story):
                expected[path] = found.get(path)
        assert found == present(expected)

    def check_snapshot(self, in_doubt):
        contested = {path for story in self.unsettled() for path in story.contested}
        try:
            snapshot = self.other.snapshot(wait_timeout=0.05)
        except (so.RecoveryRequiredError, so.ConflictError):
            assert in_doubt or contested
        else:
            for path in {*snapshot, *self.files} - contested:
                assert snapshot.get(path) == self.files.get(path), path

    def teardown(self):
        """Whatever has happened, it can all be settled, and then nothing is left over."""
        with self.bench:
            self.bench.callback(lambda: [self.leave(lane, KeyError()) for lane in self.open])
            if sys.exc_info()[0] is None:
                for lane in list(self.open):
                    self.advance(lane, "rollback", None)
                    self.the_store_is_as_the_model_says()
                self.recover(None, "keep-current", None)
                self.the_store_is_as_the_model_says()
                self.store.gc(older_than=0)
                assert self.storage.files() == self.files
                assert set(self.storage.leftovers()) <= {"history", "kept"}
                self.count("runs")

    def outsider(self, meddling):
        if meddling is None:
            return
        path, how = meddling
        held = [p for p in PATHS if any(p in self.held_by(story) for story in self.unsettled())]
        path = held[PATHS.index(path) % len(held)] if held and how != "delete" else path
        holders = [story for story in self.unsettled() if path in self.held_by(story)]
        # Left out where either outcome is right, or where it is up to the storage.
        unchanged = self.storage.files().get(path) == self.files.get(path)
        if any(
            below([path], folder) for story in self.unsettled() for folder in story.folders
        ) or any(how == "delete" or (unchanged and story not in self.dead) for story in holders):
            return
        # On disk a file that is being moved takes an edit along, to whichever name it ends with.
        moves = [
            c[1] for story in holders for c in story.calls if c[0].startswith(("move", "undo"))
        ]
        if moves and (file := self.bench.root / path).is_file() and file.stat().st_nlink > 1:
            return
        self.meet(Story(tops={top(path)}))
        for story in holders:
            base = story.contested.setdefault(path, self.files.get(path))
            if base is not None and path in story.after.replaced and story not in self.dead:
                story.displaced[path] = base
        self.files = present(self.files | {path: self.bench.meddle(path, how)})
        self.count("outside writes over a published file" if holders else "other outside writes")

    def begin(self, lane, undoable):
        store = self.other if lane == 2 else self.store
        block = store.transaction(undoable=undoable, wait_timeout=0)
        tx = block.__enter__()
        self.meet(story := Story(tx.id, undoable))
        self.open[lane] = story, block, tx, exactly(self.bench.root)

    def call(self, story, tx, name, *arguments):
        story.tops |= {top(path) for path in arguments if isinstance(path, str)}
        if name.endswith("_folder"):
            story.folders |= set(arguments)
        try:
            seen = perform(tx, name, *arguments)
        except (so.InvalidInputError, so.ConflictError) as error:
            if name == "move_folder" and not getattr(error, "retryable", False):
                return
            raise
        # Whether an emptied folder still exists is up to the storage.
        if not (name == "move_folder" and seen is MISSING):
            story.calls.append((name, arguments, seen))

    def advance(self, lane, then, fault):
        story, _, tx, _ = self.open[lane]
        error = None
        with self.bench.failing(fault) as hook:
            try:
                if then in ("raise", "crash"):
                    raise KeyError(then)
                if then in self.bench.steps:
                    story.steps.add(then)
                    (tx.step if then == "book" else tx.commit_with)(self.bench.steps[then])
                elif then != "commit":
                    getattr(tx, then)()
            except (so.SagaError, KeyError) as caught:
                error = caught
            if error is None and then in ("publish", "book"):
                assert not story.contested, "it went on over someone else's change"
                return story.replay(self.files)
            error = self.leave(lane, error)
        return self.judge(lane, error, fired=hook.fired, asked_for=then == "rollback")

    def leave(self, lane, error):
        """End the block as ``with`` does, and return what comes out."""
        try:
            self.open[lane][1].__exit__(error and type(error), error, None)
        except (so.SagaError, KeyError) as caught:
            return caught
        return error

    def judge(self, lane, error, *, fired, asked_for):
        story, _, tx, tree = self.open.pop(lane)
        assert (tx.result is not None) == (error is None and not asked_for)
        if isinstance(error, so.SagaError) and not fired:
            assert isinstance(error, so.ConflictError | so.RecoveryRequiredError), error
            assert story.is_disturbed(), f"with nobody in its way, it got {error!r}"
        self.conclude(story, error, returned=tx.result is not None)
        if not (story.committed or story.rivals or story in self.dead):
            assert exactly(self.bench.root) == tree
        if story.contested and not fired:
            assert story in self.dead or all(base is None for base in story.contested.values())
        self.count(f"transactions that ended in {type(error).__name__ if error else 'no error'}")

    def conclude(self, story, error, *, returned):
        pending = {item.id: item for item in self.store.pending()}.get(story.id)
        state = pending and pending.state
        decided = state == "committed" or ("send", story.id) in self.bench.effects
        assert returned or not decided or isinstance(error, so.InDoubtError), error
        story.committed = returned or decided
        if story.committed:
            assert not story.contested, "it committed over someone else's change"
            story.replay(self.files)
            self.files = dict(story.after.files)
            if story.undoable and story.changes_files():
                self.history.append(story)
        elif pending is not None:
            story.unsure = set(pending.paths)
        (self.ended if pending is None else self.dead).append(story)

    def held_by(self, story):
        return set() if story.committed else story.after.written | story.unsure

    def unsettled(self):
        return [*(story for story, *_ in self.open.values()), *self.dead]

    def meet(self, story):
        for other in self.unsettled():
            other.rivals.append(story)
            story.rivals.append(other)


@pytest.mark.variants(quick=1)
@pytest.mark.parametrize("kind", ["local", "memory"])
def test_the_store_matches_a_dictionary(kind, scratch, calls, monkeypatch):
    monkeypatch.setattr(branch_resolver, "PAUSES", (0, 0, 0))
    monkeypatch.setattr(_system, "THREADS", 1)  # So that a fault hits the same call each time.
    run_state_machine_as_test(
        seed(SEED)(lambda: Stores(Bench(kind, scratch / "root", calls))),
        settings=settings(
            max_examples=amount(quick=20, long=120),
            stateful_step_count=20,
            deadline=None,
            database=None,
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        ),
    )
