import pytest

from saga_overlay._protocol import records
from saga_overlay._protocol.claims import Footprint, Holdings, Reaction, Rival, find_obstacle
from saga_overlay.backend import Claimant


def claimant(id, live=True, **paths):
    return rival(id, live, [records.encode(Footprint(**paths).record())])


def rival(id, live, claims):
    return Rival(found := Claimant(id=id, live=live, claims=claims), Footprint.of(found))


@pytest.mark.parametrize(
    ("one", "other", "overlap"),
    [
        ("a", "a", True),
        ("a", "a/b/c", True),
        ("", "a", True),
        ("a", "ab", False),
        ("a/b", "a/c", False),
    ],
)
def test_a_path_overlaps_its_ancestors_unless_both_only_read(one, other, overlap):
    for first, second in [(one, other), (other, one)]:
        assert bool(Footprint(writes=[first]).contested(Footprint(writes=[second]))) == overlap
        assert bool(Footprint(reads=[first]).contested(Footprint(writes=[second]))) == overlap
        assert bool(Footprint(writes=[first]).contested(Footprint(reads=[second]))) == overlap
        assert not Footprint(reads=[first]).contested(Footprint(reads=[second]))


def test_a_read_claim_does_not_cover_a_write():
    wanted = Footprint(reads=["r/x", "w/x"], writes=["r/y", "w/y"])
    assert Holdings(Footprint(reads=["r"], writes=["w"])).uncovered(wanted).paths == ("r/y",)


def test_the_dead_are_recovered_the_older_yielded_to_and_the_younger_waited_for():
    others = [
        claimant("9", False, writes=["a"]),
        claimant("1", writes=["a"]),
        claimant("7", writes=["a"]),
    ]
    moves = [find_obstacle("5", Footprint(reads=["a"]), others[n:]).reaction for n in range(3)]
    assert moves == [Reaction.RECOVER, Reaction.YIELD, Reaction.WAIT]


@pytest.mark.parametrize("claims", [None, [b"not json"], [b'{"format":3}']])
def test_a_claim_that_cannot_be_read_stands_for_everything(claims):
    assert find_obstacle("5", Footprint(reads=["a"]), [rival("1", True, claims)])
