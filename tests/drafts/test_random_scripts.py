"""A draft behaves as a store does: each random script runs on one of each."""

import random

import pytest

import saga_overlay as so
from saga_overlay import sync
from tests.support.git import applied, as_git_sees, copy_of
from tests.support.storages import make_storage
from tests.support.tiers import SEED, amount
from tests.support.trees import exactly, plant

NAMES = ["a", "b", "d", "d/a", "d/e", "d/e/f", "g", "g/h"]
START = {"a": b"a\n", "d/a": b"one\r\ntwo", "d/e/f": b"\0\1", "g/h": b"h\n" * 40_000}
SEEDS = range(SEED * 10_000, SEED * 10_000 + amount(quick=30, campaign=600))


def script(chance, links):
    def data():
        size = chance.choice([0, 1, 1, 1, 3, 9_000, 20_000])
        return chance.choice([b"%d\n", b"%d\r\n", b"%d", b"\xff%d"]) % chance.randrange(1000) * size

    def call():
        path, other = chance.sample(NAMES, 2)
        return chance.choice(
            [
                ("write", (path, data()), {}),
                ("write", (path, data()), {"mode": chance.choice([0o755, 0o600])}),
                ("append", (path, data()), {}),
                ("append", (path, data()), {}),
                ("delete", (path,), {"recursive": True}),
                ("move", (path, other), {"overwrite": True}),
                *[("symlink", (path, other), {}), ("mkdir", (path,), {})] * links,
            ]
        )

    return [[call() for _ in range(chance.randint(1, 3))] for _ in range(chance.randint(1, 9))]


def attempt(target, calls, before_commit=lambda tx: None, **options):
    """The commit, or ``None`` if it is refused."""
    try:
        with target.transaction(**options) as tx:
            for name, arguments, keywords in calls:
                getattr(tx, name)(*arguments, **keywords)
            before_commit(tx)
    except (so.InvalidInputError, so.NotFoundError):
        return None
    return tx.result


def leaves_empty_directory(target):
    """A draft, like git, has none but those that were asked for."""
    found = exactly(target)
    return any(
        found[name][1] is None and not any(n.startswith(f"{name}/") for n in found)
        for name in found
    )


def seen(target):
    files = {name: target.read(name) for name in target.list()}
    assert dict(target.snapshot()) == files
    assert [target.stat(name).size for name in files] == list(map(len, files.values()))
    return files, target.list(links=True), target.list("", links=False)


@pytest.mark.parametrize("seed", SEEDS)
def test_on_disk(tmp_path, seed):
    plain_root, root = (plant(tmp_path / name, START | {"b": "d"}) for name in ("plain", "root"))
    start = exactly(root)
    with (
        sync.open_store(plain_root, durable=False) as plain,
        sync.open_store(root, durable=False) as store,
    ):
        draft = store.draft("d")
        for calls in script(random.Random(seed), links=True):
            expected = attempt(plain, calls)
            assert bool(attempt(draft, calls)) == bool(expected), calls
            assert seen(draft) == seen(plain), calls
            if leaves_empty_directory(plain_root):
                break
        assert exactly(root) == start
        patched, changes = applied(draft.diff(), copy_of(root, tmp_path / "copy")), draft.changes()
        commit = draft.commit(undoable=True)
        assert as_git_sees(root) == patched
        assert contents(root) == contents(plain_root)
        assert {change.path for change in changes} >= {change.path for change in commit.changes}
        if commit.changes:
            store.undo(commit.id)
            assert exactly(root) == start
    assert not list(root.glob(".saga/private/*/*"))


def contents(root):
    return {name: (is_link, data) for name, (is_link, _, data) in as_git_sees(root).items()}


@pytest.mark.variants(quick=8, slow=2)
@pytest.mark.parametrize("seed", SEEDS[:60])
@pytest.mark.parametrize("kind", ["memory", "seaweedfs"])
def test_without_directories(tmp_path, kind, seed):
    one, two = make_storage(kind, tmp_path), make_storage(kind, tmp_path)
    one.fill(START), two.fill(START)
    with sync.open_store(one.target) as plain, sync.open_store(two.target) as store:
        draft = store.draft("d")
        for calls in script(random.Random(seed), links=False):
            if attempt(draft, calls):
                assert attempt(plain, calls), calls
            elif attempt(plain, calls):
                # A bucket can have both "g" and "g/h". A draft, like a disk, cannot.
                paths = {*one.files(), *two.files(), *draft.list()}
                paths |= {name for _, given, _ in calls for name in given if isinstance(name, str)}
                assert any(name.startswith(f"{top}/") for name in paths for top in paths), calls
                return
            assert seen(draft) == seen(plain), calls
        assert two.files() == START
        draft.commit()
        assert two.files() == one.files()


@pytest.mark.parametrize("seed", SEEDS)
def test_the_history(tmp_path, seed):
    """Every diff applies, every old version reads, and a rewind gives the tree that there was."""
    root, chance = plant(tmp_path / "root", START | {"b": "d"}), random.Random(seed)
    trees, copies, staged, touched = {}, {}, [], []
    with sync.open_store(root, durable=False) as store:
        for number, calls in enumerate(script(chance, links=True)):
            before, copy = exactly(root), copy_of(root, tmp_path / str(number))
            commit = attempt(store, calls, lambda tx: staged.append(tx.diff()), undoable=True)
            # A move that is refused has linked its source, and that is a change time like any.
            touched += [given[0] for name, given, _ in calls if name == "move" and not commit]
            if commit and exactly(root) != before:
                assert applied(staged[-1], copy_of(copy, tmp_path / "copy")) == as_git_sees(root)
                trees[commit.id], copies[commit.id] = before, (copy, as_git_sees(root))
        for id, (copy, after) in copies.items():
            for name, (is_link, _, data) in as_git_sees(copy).items():
                try:
                    assert is_link or store.read(name, before=id) == data
                except so.ConflictError:
                    assert any(f"{name}/".startswith(f"{source}/") for source in touched)
            assert applied(store.diff(id), copy) == after
        if trees:
            end, id = exactly(root), chance.choice(list(trees))
            rewound = store.rewind(id)
            assert exactly(root) == trees[id]
            if store.history()[0].id == rewound.id:
                store.undo(rewound.id)
            assert exactly(root) == end
