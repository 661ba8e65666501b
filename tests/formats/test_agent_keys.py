"""``2/agents.json`` has a tool call's key, a section's, and a turn that waits in a draft."""

import json
from pathlib import Path

from langchain_core.messages import HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from saga_overlay._private import entries
from saga_overlay._private.keys import Key
from saga_overlay.deepagents import SagaBackend, SummarizationMiddleware
from saga_overlay.deepagents._replies import Replies
from tests.deepagents.support import GO, THREAD, Scripted, agent, edit, use
from tests.support.trees import plant


def archive(backend):
    said = [HumanMessage("go", id="human")]
    SummarizationMiddleware(Scripted(), backend)._offload_to_backend(backend, said, "s")


def paused(backend, first=None):
    script = [first or edit("ledger", "END", "drafted END"), use("delete", file_path="/none")]
    return agent(backend, script, interrupt_on={"delete": True}, checkpointer=InMemorySaver())


def test_they_are_understood(tmp_path):
    files = json.loads((Path(__file__).with_name("2") / "agents.json").read_text())["files"]
    root = plant(tmp_path, {path: text.encode() for path, text in files.items()})
    with SagaBackend(tmp_path / "elsewhere") as other:
        checkpoints = paused(other, use("ls", path="/"))
        checkpoints.invoke(GO, THREAD)
    stored = [entries.decode(text.encode(), Key)[0] for p, text in files.items() if "/keys/" in p]
    (call,) = (json.loads(key.result) for key in stored if key.key.startswith("deepagents call"))
    assert Replies.decode(None, call).tool_call_id == "call"
    with SagaBackend(root) as backend:
        archive(backend)
        graph = paused(backend).copy({"checkpointer": checkpoints.checkpointer})
        with backend.transaction():
            graph.invoke(Command(resume={"decisions": [{"type": "reject"}]}), THREAD)
    assert (root / "ledger").read_text() == "pay drafted END"
    assert (root / "conversation_history/s.md").read_text() == files["conversation_history/s.md"]
