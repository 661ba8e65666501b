"""Damaged journals, history entries, artifacts and plans: only typed errors, and no escape."""

import contextlib
import re

import anyio
import pytest

import saga_overlay as so
from saga_overlay._recovery import branch_resolver
from saga_overlay_backends.fsspec import _watch
from saga_overlay_backends.fsspec._session import RemoteSession
from tests.campaign.effort import amount, chance_for, figures
from tests.campaign.fuzz import framing, seeds
from tests.campaign.fuzz.mutations import Mutator
from tests.campaign.fuzz.readers import STEPS, attempt, command, use_the_commands, use_the_store
from tests.campaign.fuzz.sandbox import InMemory, OnDisk
from tests.support.trees import fill


@pytest.fixture(autouse=True)
def impatient(monkeypatch, scratch):
    """A damaged lease may rightly ask for a wait of up to a day."""
    wait = RemoteSession.allow_for_late_writes
    monkeypatch.setattr(
        RemoteSession, "allow_for_late_writes", lambda self, s: wait(self, min(s, 0.01))
    )
    monkeypatch.setattr(_watch, "LONGEST", 0.01)
    monkeypatch.setattr(branch_resolver, "PAUSES", (0, 0))
    monkeypatch.chdir(scratch)


@pytest.fixture
def on_disk(scratch, monkeypatch, calls):
    return OnDisk(scratch / "sandbox", monkeypatch, calls)


@pytest.fixture
def in_memory(scratch, monkeypatch):
    return InMemory(scratch / "sandbox", monkeypatch)


def trials(sandbox, name, *, quick, long):
    """A fresh sandbox for each trial, and one mutator for all."""
    mutator = Mutator(chance_for(name), sandbox.outside)
    for _ in range(amount(quick=quick, long=long)):
        sandbox.reset()
        yield mutator
        figures[f"fuzzing: {name}"] += 1


@contextlib.contextmanager
def confined(sandbox, damage):
    before = sandbox.surroundings()
    try:
        yield
        assert sandbox.escapes == []
        assert sandbox.surroundings() == before
    except Exception as error:
        error.add_note(f"with {damage}")
        raise


def id_in(names):
    return re.search("[0-9a-f]{24}", " ".join(map(str, names)))[0]


def use(sandbox, chance, names):
    id = id_in(names)
    if chance.random() < 0.1:
        use_the_commands(sandbox, chance, id)
    else:
        anyio.run(use_the_store, sandbox, chance, id)


def test_local_journals(on_disk):
    for mutator in trials(on_disk, "local journals", quick=50, long=700):
        anyio.run(mutator.chance.choice(seeds.UNFINISHED), on_disk)
        journal = mutator.chance.choice(sorted(on_disk.folder.glob("*/.saga/*.journal")))
        with confined(on_disk, framing.damage_journal(mutator, journal)):
            use(on_disk, mutator.chance, [journal.name])


def test_local_history_entries_and_endings(on_disk):
    for mutator in trials(on_disk, "local history entries and endings", quick=30, long=400):
        anyio.run(mutator.chance.choice(seeds.FINISHED), on_disk)
        entry = mutator.chance.choice(sorted(on_disk.folder.glob("*/.saga/*/*.json")))
        with confined(on_disk, framing.damage_file(mutator, entry)):
            use(on_disk, mutator.chance, [entry.name])


def test_remote_objects(in_memory):
    for mutator in trials(in_memory, "remote objects", quick=30, long=400):
        chance = mutator.chance
        anyio.run(chance.choice([*seeds.UNFINISHED, *seeds.FINISHED]), in_memory)
        keys = in_memory.fs.find(f"{in_memory.root}/.saga")
        [key] = chance.choices(keys, [in_memory.fs.size(key) ** 0.5 for key in keys])
        in_memory.fs.clear_instance_cache()  # So that the probe's result is read from the store.
        with confined(in_memory, framing.damage_object(mutator, in_memory.fs, key)):
            use(in_memory, chance, keys)


@pytest.mark.parametrize("where", ["in the store", "elsewhere"])
def test_artifacts(on_disk, where):
    """One that lies elsewhere names its store, and the sandbox refuses to open any other."""
    for mutator in trials(on_disk, f"artifacts {where}", quick=10, long=100):
        chance = mutator.chance
        anyio.run(chance.choice([seeds.contested, seeds.in_doubt]), on_disk)
        (artifact,) = on_disk.root.glob(".saga/recovery/*.json")
        if where == "elsewhere":
            artifact = artifact.rename(on_disk.folder / artifact.name)
        with confined(on_disk, framing.damage_file(mutator, artifact)):
            form = chance.choice([[], ["--json"]])
            command("status", on_disk.target, *form)
            command("recover", artifact, *STEPS, *form)
            if where == "elsewhere":
                on_disk.escapes.clear()
            anyio.run(use_the_store, on_disk, chance, id_in([artifact.name]))


def test_plans(on_disk):
    async def make(targets, options):
        (await so.plan_overlay(source, targets, **options)).save(plan)

    async def apply(targets):
        with contextlib.suppress(so.InvalidInputError, so.UnsupportedError):
            loaded = so.Plan.load(plan)
            assert so.Plan.from_json(loaded.to_json()) == loaded
        return await attempt(so.apply_overlay(source, targets, plan=plan))

    source, plan = on_disk.folder / "source", on_disk.folder / "plan.json"
    for mutator in trials(on_disk, "plans", quick=60, long=800):
        chance, before = mutator.chance, on_disk.files()
        (fill(source, seeds.OVERLAY) / "run").chmod(0o755)
        targets = on_disk.targets[: chance.choice([1, 2])]
        anyio.run(make, targets, chance.choice(seeds.PLANS))
        with confined(on_disk, framing.damage_file(mutator, plan)):
            if chance.random() < 0.2:
                flags = chance.choice([[], ["--json"], ["--dry-run"]])
                applied = command("apply", source, *targets, "--plan", plan, *flags) == 0
            else:
                applied = anyio.run(apply, targets)
            assert applied or on_disk.files() == before


def too_deep(_):
    return b'{"unknown":' + b"[" * 30_000


def without_batch(payload):
    return framing.without_checksum(payload).replace(rb"\"batch\"", rb"\"other\"")


@pytest.mark.parametrize(
    ("seed", "name", "edit"),
    [
        (seeds.interrupted, "open/*.owner-*", too_deep),
        (seeds.interrupted, "probes/*", too_deep),
        (seeds.committed, "data/*.record-0", without_batch),
        (seeds.history, "history/*", without_batch),
    ],
)
def test_damage_that_few_trials_come_upon(in_memory, seed, name, edit):
    in_memory.reset()
    anyio.run(seed, in_memory)
    [key] = in_memory.fs.glob(f"{in_memory.root}/.saga/{name}")
    framing.edit_payload(in_memory.fs, key, edit)
    in_memory.fs.clear_instance_cache()
    assert anyio.run(use_the_store, in_memory, chance_for(name), id_in(in_memory.fs.store))


def test_resuming_a_crashed_lead_says_that_it_needs_recovery(on_disk):
    async def resume():
        with anyio.fail_after(5):
            async with so.open_store(on_disk.target) as store:
                [pending] = await store.pending()
                async with store.resume(pending.id):
                    pass

    on_disk.reset()
    anyio.run(seeds.joined, on_disk)
    with pytest.raises(so.RecoveryRequiredError, match="both stores"):
        anyio.run(resume)


def test_a_crashed_lead_with_a_damaged_claim_does_not_outlast_the_timeout(in_memory):
    async def write():
        with anyio.fail_after(5):
            async with so.transaction(in_memory.target, wait_timeout=0.05) as tx:
                await tx.write("a", b"new")

    in_memory.reset()
    anyio.run(seeds.joined, in_memory)
    [claim] = in_memory.fs.glob(f"{in_memory.root}/.saga/open/*.claim-0")
    in_memory.fs.pipe_file(claim, b"damaged")
    with pytest.raises((so.ConflictError, so.RecoveryRequiredError)):
        anyio.run(write)
