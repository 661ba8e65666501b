"""``2/agents.json`` has a tool call's key, a section's, and a turn that waits in a draft."""

import json
from pathlib import Path

from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from saga_overlay.deepagents import SagaBackend, SummarizationMiddleware
from tests.deepagents.support import GO, THREAD, Scripted, agent, answers, edit, use
from tests.support.trees import plant

PAY = {"file_path": "/ledger", "old_string": "END", "new_string": "pay END"}


def exercise(backend):
    """With the same ids each time."""
    call = AIMessage("", id="ai", tool_calls=[{"name": "edit_file", "args": PAY, "id": "call"}])
    said, thread = [HumanMessage("go", id="human"), call], {"configurable": {"thread_id": "other"}}
    graph = agent(backend, [], checkpointer=InMemorySaver())
    graph.update_state(thread, {"messages": said}, as_node="model")
    SummarizationMiddleware(Scripted(), backend)._offload_to_backend(backend, said, "s")
    return answers(graph.invoke(None, thread))


def paused(backend, first=None):
    script = [first or edit("ledger", "END", "drafted END"), use("delete", file_path="/none")]
    return agent(backend, script, interrupt_on={"delete": True}, checkpointer=InMemorySaver())


def test_they_are_understood(tmp_path):
    files = json.loads((Path(__file__).with_name("2") / "agents.json").read_text())["files"]
    root = plant(tmp_path, {path: text.encode() for path, text in files.items()})
    with SagaBackend(tmp_path / "elsewhere") as other:
        checkpoints = paused(other, use("ls", path="/"))
        checkpoints.invoke(GO, THREAD)
    with SagaBackend(root) as backend:
        assert [reply.status for reply in exercise(backend)] == ["success"]
        graph = paused(backend).copy({"checkpointer": checkpoints.checkpointer})
        with backend.transaction():
            graph.invoke(Command(resume={"decisions": [{"type": "reject"}]}), THREAD)
    assert (root / "ledger").read_text() == "pay drafted END"
    assert (root / "conversation_history/s.md").read_text() == files["conversation_history/s.md"]
