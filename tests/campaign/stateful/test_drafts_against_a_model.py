"""A draft, keys and rewinds take turns with outsiders, faults and crashes."""

import contextlib
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

import saga_overlay as so
from saga_overlay._recovery import branch_resolver
from saga_overlay_backends.local import _system
from tests.campaign.effort import SEED, amount
from tests.campaign.stateful.bench import Bench
from tests.campaign.stateful.dictionary import present
from tests.support import draft_model

paths = st.sampled_from(["a", "b", "d/a", "d/e/a"])
data = st.sampled_from([1, 2, 70_000]).map(lambda size: b"%d" % size * size)
scripts = st.lists(
    st.tuples(st.sampled_from(["write", "append", "append", "delete"]), paths, data),
    min_size=1,
    max_size=4,
)
#: Which write fails, whether it takes effect first, and whether the process dies there.
faults = st.none() | st.tuples(st.sampled_from(range(45)), st.booleans(), st.booleans())
keys = st.sampled_from([None, None, "j", "k"])


class State(NamedTuple):
    files: dict
    draft: dict
    #: Each with whether it is the draft's.
    keys: frozenset

    def shown(self):
        return self.files, draft_model.applied(self.draft, self.files), self.keys


class Drafts(RuleBasedStateMachine):
    def __init__(self, bench):
        super().__init__()
        self.bench, self.storage, (self.store, self.other) = bench, bench.storage, bench.stores
        self.state = State({}, {}, frozenset())
        #: By id: the files before and after, and the paths that it changed.
        self.history = {}

    @rule(script=scripts, key=keys, drafted=st.sampled_from([True, True, False]), fault=faults)
    def run(self, script, key, drafted, fault):
        def work(tx):
            assert (key, drafted) not in self.state.keys, "it ran again"
            for verb, path, content in script:
                if verb == "delete":
                    tx.delete(path, missing_ok=True)
                else:
                    getattr(tx, verb)(path, content)

        files, draft, used = new = self.state
        changes = draft if drafted else {}
        for verb, path, content in script:
            content = None if verb == "delete" else content
            changes = draft_model.changed(changes, files, verb, path, content)
        if (key, drafted) not in used:
            changes, used = (
                draft_model.settled(changes),
                used | {(key, drafted)} - {(None, drafted)},
            )
            after = files if drafted else draft_model.applied(changes, files)
            new = State(after, changes if drafted else draft, used)
        target = self.store.draft("d") if drafted else self.store
        self.attempt(lambda: target.run(work, key=key, undoable=True), new, fault, "runs")

    @rule(
        top=st.sampled_from(["", "", "a", "d"]),
        verb=st.sampled_from(["commit", "commit", "force", "discard"]),
        fault=faults,
    )
    def review(self, top, verb, fault):
        (files, draft, used), real = self.state, self.store.draft("d")
        chosen = {path: change for path, change in draft.items() if path.startswith(top)}

        def act():
            if verb != "discard":
                return real.commit([top] if top else None, force=verb == "force", undoable=True)
            return real.discard([top]) if top else real.drop()

        if top and not chosen:
            return
        if verb == "commit" and (conflicts := draft_model.conflicts(chosen, files)):
            assert sorted(self.refused(act).paths) == conflicts
            return
        new = State(
            files if verb == "discard" else draft_model.applied(chosen, files),
            {path: change for path, change in draft.items() if path not in chosen},
            frozenset(key for key in used if top or not key[1]),
        )
        self.attempt(act, new, fault, "reviews")

    @rule(path=paths, how=st.sampled_from(["edit", "replace"]))
    def outsider(self, path, how):
        files = self.state.files | {path: self.bench.meddle(path, how)}
        self.state = self.state._replace(files=files)

    @precondition(lambda self: self.history)
    @rule(age=st.integers(1, 4), force=st.booleans(), fault=faults)
    def rewind(self, age, force, fault):
        ids, files, holes = list(self.history)[-age:], dict(self.state.files), set()
        for before, after, changed in map(self.history.get, reversed(ids)):
            holes |= {path for path in changed if files.get(path) != after.get(path)}
            files |= {path: before.get(path) for path in changed}

        def act():
            return self.store.rewind(ids[0], force=force and not holes)

        if holes:
            assert holes & set(self.refused(act).paths)
        else:
            self.attempt(act, self.state._replace(files=present(files)), fault, "rewinds")

    @rule()
    def collect(self):
        for id in self.store.gc(older_than=0, keep_last=3).history:
            del self.history[id]
        assert self.observe() == self.state.shown()

    def refused(self, act):
        with pytest.raises(so.ConflictError) as conflict:
            act()
        assert self.observe() == self.state.shown()
        self.bench.count("conflicts of drafts and rewinds")
        return conflict.value

    def attempt(self, act, new, fault, what):
        """The caller is told the truth, and a plain recovery leaves the old state or the new."""
        old, error = self.state, None
        try:
            with self.bench.failing(fault) as hook:
                act()
        except (so.StorageError, so.RecoveryRequiredError) as caught:
            assert hook.fired, caught
            error = caught
        self.other.recover()
        found = self.observe()
        if isinstance(error, so.InDoubtError) and old.shown() == new.shown() and old != new:
            return self.review("", "discard", None)  # Nothing shows which of the two it is.
        stands = error is None or (isinstance(error, so.InDoubtError) and found != old.shown())
        self.state = new if stands else old
        assert found == self.state.shown()
        for commit in self.other.history(limit=1):
            if commit.id not in self.history:
                assert stands or isinstance(error, so.InDoubtError)
                self.history[commit.id] = old.files, new.files, [c.path for c in commit.changes]
        return self.bench.count(what if stands else f"{what} that failed")

    def observe(self):
        draft, used = self.other.draft("d"), set()
        for key, drafted in [(key, drafted) for key in "jk" for drafted in (False, True)]:
            with contextlib.suppress(ZeroDivisionError):
                (draft if drafted else self.other).run(lambda _: 1 / 0, key=key)
                used.add((key, drafted))
        return self.storage.files(), dict(draft.snapshot()), used

    def teardown(self):
        self.bench.close()


@pytest.mark.variants(quick=1, slow=1)
@pytest.mark.parametrize("kind", ["local", "memory"])
def test_drafts_keys_and_rewinds_match_a_dictionary(kind, scratch, calls, monkeypatch):
    monkeypatch.setattr(branch_resolver, "PAUSES", (0, 0, 0))
    monkeypatch.setattr(_system, "THREADS", 1)  # So that a fault hits the same call each time.
    run_state_machine_as_test(
        seed(SEED)(lambda: Drafts(Bench(kind, scratch / "root", calls))),
        settings=settings(
            max_examples=amount(quick=8, long=150),
            stateful_step_count=20,
            deadline=None,
            database=None,
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        ),
    )
