"""The queue's index, against comparing each transaction with all in front of it."""

import random

import pytest

from saga_overlay._commit.wait_queue import WaitQueue
from saga_overlay._protocol.claims import Footprint
from saga_overlay._runtime.throttle import Throttle

PATHS = ["", "a", "a/b", "a/b/c", "a/d", "e", "f", "g/h", "g/i", ".saga/private/keys/k.entry"]


def test_it_finds_the_nearest_that_is_in_the_way():
    chance, queue, waiting, held_up = random.Random(0), WaitQueue(), {}, []
    for id in map(str, range(2000)):
        while len(waiting) > chance.randrange(8):
            queue.leave(gone := chance.choice(list(waiting)))
            del waiting[gone]
        many = [f"many/{id}/{n}" for n in range(chance.choice([0, 0, 0, 70]))]
        reads, writes = (chance.sample(PATHS, chance.randrange(2)) for _ in range(2))
        mine = Footprint(reads=reads, writes=writes + many)
        nearest = next((other for other in reversed(waiting) if mine.held_by(waiting[other])), None)
        waiting[id] = queue.join(id, mine, 0).footprint
        found = queue.ahead(id)
        assert (found and found[0].id) == nearest
        held_up.append(nearest is not None)
    assert 200 < sum(held_up) < 1800


@pytest.mark.asyncio
async def test_two_calls_of_one_transaction_leave_the_throttle():
    throttle = Throttle()
    for _ in range(2):
        await throttle.enter("one", is_group=False)
    for _ in range(2):
        throttle.leave("one")
    assert throttle.is_idle
