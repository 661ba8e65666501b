"""A write without an answer may be in flight, unless its driver saw that it never left."""

from types import SimpleNamespace

import pytest

from saga_overlay.backend import RefusedError, RequestError, Stat, StorageError
from saga_overlay_backends.fsspec._drivers import wire
from saga_overlay_backends.fsspec._remote import Remote, WriteStatus


def write(status, write_status, *, watched=False, found=None):
    """One write that fails with this status, and is not sent again."""
    remote = Remote(SimpleNamespace(memory={}), "acme://bucket", str, patience=0)
    remote.link.retries = lambda: lambda failure: False

    def request():
        wire.current().watched = watched
        raise RequestError(status, "it broke")

    return remote.write("a", request, lambda: found, write_status=write_status)


@pytest.mark.parametrize(
    ("status", "watched", "in_flight"),
    [(None, False, 1), (502, False, 1), (504, False, 1), (403, False, 0), (None, True, 0)],
)
def test_only_a_write_that_cannot_arrive_counts_as_refused(status, watched, in_flight):
    with pytest.raises(StorageError) as caught:
        write(status, write_status := WriteStatus(), watched=watched)
    assert (write_status.in_flight, write_status.effect) == (in_flight, bool(in_flight))
    assert isinstance(caught.value, RefusedError) is not bool(in_flight)


def test_an_unwatched_write_that_landed_unanswered_has_succeeded():
    assert write(None, write_status := WriteStatus(), found=Stat(version="ours")) == "ours"
    assert (write_status.in_flight, write_status.effect) == (0, True)
