"""Archive a section and link it in a LangGraph checkpoint, so that both exist or neither does.

python checkpoint_link.py FOLDER
"""

import argparse
import asyncio
import operator
from pathlib import Path
from typing import Annotated, TypedDict

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph

import saga_overlay as so
from saga_overlay.deepagents import offload

ARCHIVE = "conversation_history/thread-7.md"


class State(TypedDict):
    #: The key and the path of each section that has been archived.
    links: Annotated[list[dict[str, str]], operator.add]


def build_graph(checkpointer: SqliteSaver):
    builder = StateGraph(State).add_node("archive", lambda state: {}).add_edge(START, "archive")
    return builder.compile(checkpointer=checkpointer)


def thread(id: str):
    return {"configurable": {"thread_id": id}}


def links(graph, id: str) -> list[dict[str, str]]:
    return graph.get_state(thread(id)).values.get("links", [])


def link(context: so.StepContext) -> None:
    update = {"links": [{"key": context.key, "path": context.args["path"]}]}
    context.deps.update_state(thread(context.args["thread"]), update, as_node="archive")


def is_linked(context: so.StepContext) -> bool:
    """SQLite runs in this process, so a write that has not landed by now never will."""
    return any(each["key"] == context.key for each in links(context.deps, context.args["thread"]))


LINK = so.Step("link-in-checkpoint", link, landed=is_linked)


async def main(folder: Path) -> None:
    async with so.open_store(folder / "agent") as store:
        with SqliteSaver.from_conn_string(str(folder / "checkpoints.db")) as checkpointer:
            graph = build_graph(checkpointer)
            store.register(LINK, deps=graph)
            await store.recover()

            section = "## An earlier part of the conversation\n\n"
            await offload(store, ARCHIVE, section, link=LINK, args={"thread": "7", "path": ARCHIVE})
            sections = (await store.read(ARCHIVE)).count(b"## ")
            print(f"sections: {sections}, links: {len(links(graph, '7'))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    asyncio.run(main(parser.parse_args().folder))
