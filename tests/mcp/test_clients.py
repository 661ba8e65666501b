"""The real command, with real clients on its pipes."""

import asyncio
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from saga_overlay import sync
from tests.mcp.support import ENVIRONMENT, Wire, command, replacing, started
from tests.support.processes import cli

OLD = {"app.py": b"def old():\r\n    pass\r\n", "use.py": b"old()\n"}
NEW = {"app.py": b"def new():\r\n    pass\r\n", "use.py": b"new()\n", "NEWS": b"by hand\nnew\n"}
PATCH = """*** Begin Patch
*** Update File: app.py
@@
-def old():
+def new():
*** Update File: use.py
@@
-old()
+new()
*** End Patch
"""


def rename(disk):
    """A model's part: it yields calls, and is sent their answers. A person writes meanwhile."""
    disk.fill(OLD | {"NEWS": b""})
    assert (yield "grep", {"text": "old"}).count("old()") == 2
    yield "read_text_file", {"path": "NEWS"}
    assert "+def new():" in (yield "apply_patch", {"patch": PATCH})
    disk.fill({"NEWS": b"by hand\n"})
    assert "read it again" in (yield "write_file", {"path": "NEWS", "content": "new\n"})
    assert "by hand" in (yield "read_text_file", {"path": "NEWS"})
    yield "write_file", {"path": "NEWS", "content": "by hand\nnew\n"}
    yield None


@pytest.mark.asyncio
@pytest.mark.variants(quick=1, slow=None)
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_official_client(disk, mode):
    script, answer = rename(disk), None
    async with started(command(disk.root), mode=mode) as agent:
        while call := script.send(answer):
            answer = (await agent.client.call_tool(*call)).content[0].text
    assert disk.files() == NEW


@pytest.mark.slow
@pytest.mark.asyncio
async def test_the_openai_agents_sdk(disk, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    from agents import Agent, RunConfig, Runner
    from agents.mcp import MCPServerStdio
    from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

    script = rename(disk)

    def respond(asked):
        answer = asked.input[-1].get("output")
        if call := script.send(answer and str(answer)):
            return [function_call(*call, call_id=f"call-{len(asked.input)}")]
        return [assistant_message("done")]

    program, *words = command(disk.root)
    parameters = {"command": program, "args": words, "env": ENVIRONMENT}
    async with MCPServerStdio(parameters, client_session_timeout_seconds=120) as server:
        model = ScriptedModel([ModelStep.respond(respond)] * 7)
        agent = Agent(name="renamer", model=model, mcp_servers=[server])
        result = await Runner.run(agent, "Rename it.", run_config=RunConfig(tracing_disabled=True))
    assert result.final_output == "done" and disk.files() == NEW


@pytest.mark.slow
@pytest.mark.asyncio
async def test_pydantic_ai(disk):
    from pydantic_ai import Agent
    from pydantic_ai.mcp import MCPToolset, StdioTransport
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    script = rename(disk)

    async def respond(messages, _):
        call = script.send(str(messages[-1].parts[-1].content) if len(messages) > 1 else None)
        return ModelResponse([ToolCallPart(*call) if call else TextPart("done")])

    program, *words = command(disk.root)
    transport = StdioTransport(program, words, env=ENVIRONMENT, keep_alive=False)
    agent = Agent(FunctionModel(respond), toolsets=[MCPToolset(transport, init_timeout=120)])
    assert (await agent.run("Rename it.")).output == "done" and disk.files() == NEW


@pytest.mark.slow
@pytest.mark.asyncio
@pytest.mark.variants(slow=1)
async def test_two_servers_on_one_root_lose_nothing(place):
    """Each adds lines to one file by reading and writing all of it, and to another by edits."""
    place.fill({"written": b"", "edited": b"end"})
    target, refusals = [place.target, *place.flags], []

    async def work(call, name):
        for line in (f"{name}{n}\n" for n in range(10)):
            await call("edit_file", path="edited", edits=replacing(("end", f"{line}end")))
            while True:
                text = await call("read_text_file", path="written")
                arguments = {"path": "written", "content": text + line}
                if not (result := await call.client.call_tool("write_file", arguments)).is_error:
                    break
                refusals.append(result.content[0].text)

    async with started(command(*target)) as one, started(command(*target)) as other:
        await asyncio.gather(work(one, "a"), work(other, "b"))
    lines = [f"{name}{n}".encode() for name in "ab" for n in range(10)]
    found = {name: sorted(data.split()) for name, data in place.files().items()}
    assert found == {"written": lines, "edited": [*lines, b"end"]}
    assert all("read it again" in why for why in refusals)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.slow
@pytest.mark.variants(slow=1)
@pytest.mark.parametrize("end", ["disconnect", signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_call_that_is_cut_off_leaves_nothing_half_done(disk, end, tmp_path):
    """One call is in the midst of publishing, and another of a command."""
    disk.fill(old := {f"d/{n:03}": b"old\n" for n in range(300)})
    patch = "".join(f"--- a/{name}\n+++ b/{name}\n@@ -1 +1 @@\n-old\n+new\n" for name in old)
    running = tmp_path / "running"
    with Wire(command(disk.root, "--allow-run")) as server:
        script = f"touch half '{running}'; sleep 600"
        server.send("tools/call", name="run_command", arguments={"command": script})
        wait_for(running.exists)
        server.send("tools/call", name="apply_patch", arguments={"patch": patch})
        wait_for(lambda: (disk.root / "d/000").read_bytes() == b"new\n")
        server.stdin.close() if end == "disconnect" else server.send_signal(end)
        assert server.wait(120) == (0 if end == "disconnect" else -end)
    with sync.open_store(disk.root) as store:
        assert end == signal.SIGKILL or not store.pending()
        store.recover()
    assert disk.files() in (old, dict.fromkeys(old, b"new\n"))


@pytest.mark.variants(quick=1, slow=1)
@pytest.mark.parametrize(
    ("words", "why"),
    [
        (["missing"], "does not exist"),
        ([".", "--read-only", "--allow-run"], "choose one"),
        ([".", "--read-only", "--draft", "none"], "no draft"),
    ],
)
def test_a_bad_start_says_why_and_keeps_off_the_wire(tmp_path, words, why):
    done = cli("mcp", *words, cwd=tmp_path, stdin=subprocess.DEVNULL)
    assert (done.returncode, done.stdout) == (2, "") and why in done.stderr
    assert not list(tmp_path.iterdir())


def test_without_the_extra_it_says_what_to_install(tmp_path):
    code = "import sys; sys.modules['mcp'] = None; import saga_overlay.__main__"
    code += "; from saga_overlay._cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "mcp", tmp_path], capture_output=True)
    assert done.returncode == 2 and b"pip install 'saga-overlay[mcp]'" in done.stderr


@pytest.mark.slow
def test_the_guide_s_configuration(examples, disk):
    [example] = examples
    [entry] = json.loads(example.code)["mcpServers"].values()
    program = Path(sys.executable).with_name(Path(entry["command"]).name)
    with Wire([program, *entry["args"][:-1], disk.root]) as server:
        server.call("write_file", path="a", content="text")
    assert disk.files() == {"a": b"text"}
