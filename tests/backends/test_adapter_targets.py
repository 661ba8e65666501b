"""An adapter as a target: its root, and what is said of a bad one."""

import runpy
from pathlib import Path

import pytest

import saga_overlay as so
from saga_overlay import sync

EXAMPLE = Path(__file__).parents[2] / "docs/examples/sqlite_adapter.py"
SQLiteAdapter = runpy.run_path(str(EXAMPLE))["SQLiteAdapter"]


@pytest.fixture
def adapter(tmp_path):
    return SQLiteAdapter(tmp_path / "bucket.db")


def keys(adapter):
    return list(adapter.page("", 1000, None)[0])


@pytest.mark.parametrize("root", ["team/skills", "/team/skills/"])
def test_the_root_is_a_prefix_of_every_key(adapter, root):
    with sync.open_store(adapter, storage_options={"root": root}) as store:
        assert store.location == f"{adapter.location}/team/skills"
        sync.apply_overlay({"a": b"new"}, store)
    assert [key for key in keys(adapter) if "/.saga/" not in key] == ["team/skills/a"]
    assert all(key.startswith("team/skills/") for key in keys(adapter))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefix": "a"}, "no storage option 'prefix', only 'root'"),
        *(
            ({"root": root}, "root must be a prefix such as")
            for root in [None, 3, Path("a"), "..", "a/../b", "a//b", ".saga"]
        ),
    ],
)
def test_a_bad_option_is_refused_before_any_write(adapter, options, message):
    with pytest.raises(so.InvalidInputError, match=message):
        sync.apply_overlay({"a": b"new"}, adapter, storage_options=options)
    assert keys(adapter) == []


@pytest.mark.parametrize("location", [None, "", "bucket", "acme://", "acme:///bucket"])
def test_a_location_must_be_a_url(tmp_path, location):
    adapter = type("Nameless", (SQLiteAdapter,), {"location": location})(tmp_path / "bucket.db")
    with pytest.raises(so.InvalidInputError, match="location must be like 'acme://bucket'"):
        sync.apply_overlay({"a": b"new"}, adapter)
    assert keys(adapter) == []


def test_the_class_is_no_target():
    with pytest.raises(so.InvalidInputError, match="a target is a path"):
        sync.apply_overlay({"a": b"new"}, SQLiteAdapter)
