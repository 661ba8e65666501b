"""The overlay functions take ``**options``, and refuse an unknown one as Python would."""

import inspect

import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay_backends.memory import MemoryBackend
from tests.support.loops import on_both_loops

SOURCE = {"a": b"new"}
#: For each function: a misspelt keyword, and one that only another function takes.
UNKNOWN = [
    (name, keyword)
    for name, foreign in {
        "apply_overlay": "git_ref",
        "plan_overlay": "plan",
        "freeze_overlay": "into",
        "overlay_digest": "expect_digest",
    }.items()
    for keyword in ("exlude", foreign)
]


def call(module, name, keyword, tmp_path):
    target = [] if name == "overlay_digest" else [tmp_path / "target"]
    return getattr(module, name)(SOURCE, *target, **{keyword: None})


def refusal(keyword):
    return pytest.raises(TypeError, match=f"unexpected keyword argument '{keyword}'")


@on_both_loops
@pytest.mark.parametrize("module", [so, sync], ids=["async", "sync"])
@pytest.mark.parametrize(("name", "keyword"), UNKNOWN)
async def test_an_unknown_keyword_is_refused_before_any_write(module, name, keyword, tmp_path):
    with refusal(keyword):
        if inspect.isawaitable(result := call(module, name, keyword, tmp_path)):
            await result
    assert list(tmp_path.iterdir()) == []


@on_both_loops
@pytest.mark.parametrize("keyword", ["prun", "storage_options"])
async def test_a_transaction_refuses_it_and_goes_on(keyword):
    backend = MemoryBackend()
    async with so.transaction(backend) as tx:
        with refusal(keyword):
            await tx.apply_overlay(SOURCE, **{keyword: None})
        await tx.write("b", "other")
    assert backend.files() == {"b": b"other"}


def test_a_blocking_transaction_refuses_it_and_goes_on():
    backend = MemoryBackend()
    with sync.transaction(backend) as tx:
        with refusal("prun"):
            tx.apply_overlay(SOURCE, prun=True)
        tx.write("b", "other")
    assert backend.files() == {"b": b"other"}
