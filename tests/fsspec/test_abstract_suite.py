"""fsspec's own tests for a filesystem: in a transaction, on a store and on a draft."""

import contextlib

import pytest
from fsspec.tests import abstract

from saga_overlay.fsspec import SagaFileSystem
from tests.support.places import Place
from tests.support.storages import make_storage

CASES = [
    "local-transaction",
    *(
        pytest.param(f"{where}-{over}", marks=pytest.mark.campaign)
        for where in ("local", "seaweedfs")
        for over in ("transaction", "store", "draft")
        if (where, over) != ("local", "transaction")
    ),
]


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture(params=CASES)
    def fs(self, request, tmp_path_factory):
        where, over = request.param.split("-")
        place = Place(make_storage(where, tmp_path_factory.mktemp("store")))
        with contextlib.ExitStack() as stack:
            target = stack.enter_context(place.open(durable=False))
            if over == "transaction":
                target = stack.enter_context(target.transaction())
            yield SagaFileSystem(target.draft("d") if over == "draft" else target)

    @pytest.fixture
    def fs_path(self):
        return "top"


class TestCopy(abstract.AbstractCopyTests, Fixtures):
    pass


class TestGet(abstract.AbstractGetTests, Fixtures):
    pass


class TestPut(abstract.AbstractPutTests, Fixtures):
    pass


class TestPipe(abstract.AbstractPipeTests, Fixtures):
    pass


class TestOpen(abstract.AbstractOpenTests, Fixtures):
    pass
