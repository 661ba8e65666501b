import pytest

import saga_overlay as so
from saga_overlay.deepagents import SagaBackend


@pytest.mark.asyncio
async def test_an_agent_works_in_a_draft(disk):
    disk.fill({"a.md": b"one\n"})
    async with so.open_store(disk.root) as store:
        draft = await store.draft("thread")
        backend = SagaBackend(draft)
        assert (await backend.aedit("/a.md", "one", "two")).error is None
        async with backend.transaction():
            assert (await backend.awrite("/new/b.md", "two\n")).error is None
        found = (await backend.agrep("two", "/")).matches
        assert sorted(match["path"] for match in found) == ["/a.md", "/new/b.md"]
        assert disk.files() == {"a.md": b"one\n"}
        await draft.commit()
    assert disk.files() == {"a.md": b"two\n", "new/b.md": b"two\n"}
