"""Bad input, and damage, get a clear error and lose nothing."""

import shutil

import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay._private import entries
from saga_overlay._private.records import Record
from tests.support.trees import exactly, plant

LARGE = b"large\n" * 20_000


@pytest.fixture
def store(disk):
    disk.fill({"file": b"file", "folder/inner": b"inner"})
    with sync.open_store(disk.root) as opened:
        yield opened


@pytest.fixture
def draft(store):
    with (made := store.draft("d")).transaction() as tx:
        tx.write("small", "small")
        tx.write("large", LARGE)
    return made


def entry_with(disk, text):
    [found] = [p for p in disk.root.glob(".saga/private/**/*.entry") if text in p.read_bytes()]
    return found


@pytest.mark.parametrize("name", ["", "  ", None, 7, b"name", "x" * 5000, "\ud800"])
def test_a_bad_name_or_key(disk, store, name):
    with pytest.raises(so.InvalidInputError, match="name"):
        store.draft(name)
    if name is not None:
        with pytest.raises(so.InvalidInputError, match="key"):
            store.run(print, key=name)
    assert store.drafts() == []


def test_a_missing_draft(store, draft):
    with pytest.raises(so.NotFoundError, match="has no draft 'other'"):
        store.draft("other", create=False)
    draft.drop()
    for call in (draft.commit, draft.drop, draft.diff, draft.changes, draft.snapshot, draft.list):
        with pytest.raises(so.NotFoundError, match="'d' has been committed or dropped"):
            call()


def test_a_ref_that_was_cut(draft):
    with pytest.raises(so.InvalidInputError, match="whole"), sync.open_store(draft.ref[:40]):
        pass


@pytest.mark.parametrize("call", ["commit", "discard", "diff"])
def test_a_path_that_is_not_in_it(disk, draft, call):
    with pytest.raises(so.NotFoundError, match="has no change to 'file'"):
        getattr(draft, call)(["small", "file"])
    for paths in ([], ["../small"], [".saga/private"]):
        with pytest.raises(so.InvalidInputError):
            getattr(draft, call)(paths)
    assert (len(draft.changes()), len(disk.files())) == (2, 2)


def test_half_of_a_trade_between_a_file_and_a_directory(store):
    with (draft := store.draft("d")).transaction() as tx:
        tx.delete("file")
        tx.write("file/inner", "inner")
    with pytest.raises(so.InvalidInputError, match="name 'file'"):
        draft.commit(["file/inner"])
    draft.commit(["file"])
    assert store.list() == ["file/inner", "folder/inner"]


def test_a_draft_of_another_store(draft, tmp_path):
    with pytest.raises(so.NotFoundError, match="another"), sync.transaction(tmp_path / "b") as tx:
        tx.apply_draft(draft)
    assert len(draft.changes()) == 2


def test_a_link_that_is_swapped_in_leads_nowhere(disk, store, tmp_path):
    (draft := store.draft("d")).run(lambda tx: tx.write("folder/new", "new"))
    outside = plant(tmp_path / "outside", {"theirs": b"theirs"})
    shutil.rmtree(disk.root / "folder")
    (disk.root / "folder").symlink_to(outside)
    with pytest.raises(so.ConflictError, match="folder"):
        draft.commit()
    draft.commit(force=True)
    assert (list(exactly(outside)), store.read("folder/new")) == (["theirs"], b"new")


@pytest.mark.parametrize(
    ("path", "text", "damage"),
    [
        ("small", b'"small"', lambda file: file.write_bytes(b"")),
        ("small", b'"small"', lambda file: file.write_bytes(file.read_bytes()[:-1])),
        ("small", b'"small"', lambda file: file.write_bytes(file.read_bytes().upper())),
        ("large", LARGE, lambda file: file.write_bytes(LARGE.upper())),
        ("large", LARGE, lambda file: file.write_bytes(LARGE[:-1])),
        ("large", LARGE, lambda file: file.unlink()),
        ("small", b'"small"', lambda f: f.write_bytes(f.read_bytes().replace(b'll"', b'sh"'))),
    ],
)
def test_a_damaged_file_is_never_committed_and_can_be_discarded(disk, draft, path, text, damage):
    before = disk.files()
    damage(entry_with(disk, text))
    for call in (draft.commit, draft.diff, lambda: draft.read(path)):
        with pytest.raises(so.StorageError, match="the draft 'd' is damaged"):
            call()
    assert disk.files() == before
    draft.discard([path])
    assert [change.path for change in draft.commit().changes] == list({"small", "large"} - {path})


def test_a_draft_with_a_damaged_head_can_be_dropped(disk, store, draft):
    entry_with(disk, b'"stamp"').write_bytes(b"nonsense")
    with pytest.raises(so.StorageError, match=r"damaged.*drop it"):
        store.draft("d").commit()
    store.draft("d").drop()
    assert not list(disk.root.glob(".saga/private/**/*.entry"))


@pytest.mark.parametrize("path", ["../outside", "/etc/x", ".saga/x"])
def test_a_record_that_leads_out_of_the_files(disk, draft, path):
    before, file = disk.files(), entry_with(disk, b'"small"')
    record, tail = entries.decode(file.read_bytes(), Record)
    fields = {"format": 2, "action": "write", "pieces": record.pieces}
    file.write_bytes(entries.encode(Record(path=path, **fields), tail))
    with pytest.raises(so.StorageError, match="damaged"):
        draft.commit()
    assert disk.files() == before


def test_an_entry_of_a_later_format(disk, draft):
    entry_with(disk, b'"small"').write_bytes(entries.encode(entries.Header(format=3)))
    with pytest.raises(so.UnsupportedError, match="upgrade"):
        draft.commit()


def test_the_data_of_a_draft_without_a_head_goes_only_with_age(disk, store, draft):
    entry_with(disk, b'"stamp"').unlink()
    store.gc(), store.gc(older_than=3600), store.recover()
    assert entry_with(disk, LARGE)
    assert len(store.gc(older_than=0).leftovers) == 1
    assert not list(disk.root.glob(".saga/private/**/*.entry"))


@pytest.mark.parametrize(("old", "new"), [("file", "moved"), ("folder", "moved")])
@pytest.mark.parametrize("refilled", [False, True])
def test_the_half_of_a_move_that_would_delete_the_file(disk, draft, old, new, refilled):
    before = disk.files()
    draft.run(lambda tx: tx.move(old, "between"))
    draft.run(lambda tx: tx.move("between", new))
    for path in before if refilled else ():
        draft.run(lambda tx, path=path: tx.write(path, before[path]))
    with pytest.raises(so.InvalidInputError, match=f"half of a move.*name '{new}"):
        draft.commit([old])
    with pytest.raises(so.InvalidInputError, match=f"half of a move.*name '{old}"):
        draft.discard([new])
    assert disk.files() == before
    draft.commit([new])
    draft.commit([old])
    assert sorted(disk.files().values()).count(before.get(old, b"inner")) == 1 + refilled


@pytest.mark.parametrize("call", ["commit", "discard"])
def test_an_empty_path_is_not_all_of_it(draft, call):
    with pytest.raises(so.InvalidInputError, match="is empty"):
        getattr(draft, call)([""])
    assert len(draft.changes()) == 2


def test_a_wait_that_times_out_is_not_repeated(store, draft):
    events = []
    with store.transaction() as rival:
        rival.write("small", "theirs")
        rival.publish()
        with pytest.raises(so.ConflictError, match="in use"):
            draft.commit(wait_timeout=0.05, on_event=events.append)
    assert len({event.transaction_id for event in events}) == 1


def test_a_large_blob_that_was_overwritten_is_not_copied_on_the_server(place):
    place.fill({"big": b"good"})
    with place.open() as store:
        (draft := store.draft("d")).run(lambda tx: tx.write("big", b"x" * (2 << 20)))
        [blob] = [name for name in place.private() if "/blobs/" in name]
        place.fill({".saga/private/data/" + "/".join(blob.split("/")[-3:]): bytes(2 << 20)})
        with pytest.raises(so.StorageError, match="is damaged"):
            draft.commit()
    assert place.files() == {"big": b"good"}
