"""Counts the round trips in a row of a small commit to S3, where each takes exactly a second."""

import contextlib
import math

import pytest

import saga_overlay as so
from saga_overlay._commit.claims import Claims
from saga_overlay.backend import no_tick
from saga_overlay_backends.fsspec import _entry_cache, _listings, _look_ahead, _reads, _remote
from saga_overlay_backends.fsspec._drivers.base import PLAIN
from saga_overlay_backends.fsspec._sightings import sighting, sightings_of
from tests.simulation import schedule
from tests.simulation.bucket import DIALECTS, Bucket
from tests.simulation.driver import connect, probed
from tests.simulation.kernel import Process, World
from tests.simulation.network import Fault, Network
from tests.simulation.sandbox import sandbox
from tests.simulation.scenarios import Job, Scenario


async def read_and_replace(tx, path):
    await tx.write(path, await tx.read(path) + b"er")


CHANGES = {
    "create": lambda tx, path: tx.write(f"{path}.new", "new"),
    "replace": lambda tx, path: tx.write(path, "new"),
    "append": lambda tx, path: tx.append(path, "er"),
    "read and replace": read_and_replace,
    "delete": lambda tx, path: tx.delete(path),
}
PLACES = {
    "one": ["d/e/a"],
    "ten": [f"d/e/{number}" for number in range(10)],
    "ten scattered": [f"d/{number % 2 * 'e/'}{number}" for number in range(10)],
}


class Steady(Network):
    def _hop(self):
        return 0.5


def round_trips(change, paths, *, drafted=False):
    """Those from the end of the block, in a store that is open and has not met these files."""

    async def program():
        async with so.open_store(connect(network, "A", dict(memory))) as store:
            target = await store.draft("d") if drafted else store
            await target.run(lambda tx: tx.write("d/e/first", ""))
            async with target.transaction() as tx:
                for path in paths:
                    await change(tx, path)
                times.append(world.now)
            times.append(world.now)
            assert len(tx.result.changes) == len(paths)

    with sandbox(), pytest.MonkeyPatch.context() as patch:
        # The sandbox has made these smaller.
        patch.setattr(_entry_cache, "_WORTH_IT", _reads.MANY)
        patch.setattr(_reads, "SMALL", _remote.SMALL)
        for module in (_listings, _look_ahead):
            patch.setattr(module, "MANY", _reads.MANY)
        memory, world, times = probed(DIALECTS["s3"]), World(0), []
        network = Steady(world, bucket := Bucket(world, DIALECTS["s3"]), lease=1000)
        for path in paths:
            bucket.put(f"A/{path}", b"old", PLAIN)
        Process(world, "owner").start(program)
        world.run()
    assert not world.crashes
    # A request that deletes several keys can be up to half a second quicker.
    return math.ceil(times[1] - times[0] - 1e-3)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("change", CHANGES)
def test_a_commit(change, place):
    """Claim, list, look, journal, write, decide, and two to clean up. Several files are checked."""
    assert round_trips(CHANGES[change], PLACES[place]) == (8 if place == "one" else 9)


@pytest.mark.parametrize("change", ["create", "replace", "append"])
def test_a_change_to_a_draft(change):
    assert round_trips(CHANGES[change], PLACES["one"], drafted=True) == 8


def look_beside_the_listing(claims, wanted, look=Claims._look):
    """It would save a round trip, by taking what it finds for the state under the claims."""
    backend, reader = claims._backend, claims._backend._reader
    with sighting(reader):
        both = [lambda: look(claims, wanted), lambda: backend.bases(wanted.paths, no_tick)]
        obstacle, _ = backend._remote.each(lambda ask: ask(), both)
        seen = sightings_of(reader).objects

    @contextlib.contextmanager
    def look_ahead(outlook):
        with sighting(reader):
            sightings_of(reader).objects |= seen
            yield

    backend.look_ahead = look_ahead
    return obstacle


def test_the_files_cannot_be_looked_at_beside_the_listing_of_claims(monkeypatch):
    """A rival can write and end between the two. The journal then has a base that is not true."""
    jobs = [
        Job("rival", "transact", 0, [("write", "A/a", b"1")]),
        Job("owner", "transact", 0.02, [("write", "A/a", b"2")]),
    ]
    faults = [
        Fault("owner", "^LIST .*open", "delay", 0.3),
        Fault("owner", "^PUT .*record-", "kill"),
    ]
    scenario = Scenario({"A/a": b"old"}, jobs, faults, latency=0.01)

    def violations():
        with sandbox():
            return "".join("".join(schedule.run(seed, scenario).violations) for seed in range(6))

    assert not violations()
    monkeypatch.setattr(Claims, "_look", look_beside_the_listing)
    assert "'a' was changed by someone else" in violations()
