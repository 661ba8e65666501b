"""Clients of the server: in this process, and over the pipes of the real command."""

import contextlib
import json
import os
import subprocess
import sys

from mcp import Client, StdioServerParameters

import saga_overlay as so
from saga_overlay._mcp import server
from saga_overlay._mcp.calls import Calls
from saga_overlay._mcp.workspace import Roots, Workspace
from tests.services.run import OFFLINE
from tests.support.mounts import lacking
from tests.support.processes import COMMAND

#: The clients pass on few variables by themselves.
ENVIRONMENT = OFFLINE | {"OTEL_SDK_DISABLED": "true"}


class Agent:
    def __init__(self, client):
        self.client = client

    async def __call__(self, tool, /, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert not result.is_error, result.content
        [block] = result.content
        assert result.structured_content == {"content": block.text}
        return block.text

    async def refused(self, tool, /, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error, result.content
        return result.content[0].text

    async def tools(self):
        return {tool.name: tool for tool in (await self.client.list_tools()).tools}


@contextlib.asynccontextmanager
async def serving(*targets, draft=None, read_only=False, allow_run=False, **options):
    async with contextlib.AsyncExitStack() as stack:
        workspaces = []
        for target in targets:
            opening = so.open_store(target, read_only=read_only, follow_links=True, **options)
            given = str(target) if isinstance(target, os.PathLike) else "://"
            workspaces.append(Workspace(await stack.enter_async_context(opening), given, draft))
        built = server.build(Roots(workspaces), Calls(), read_only=read_only, allow_run=allow_run)
        yield Agent(await stack.enter_async_context(Client(built)))


def command(*words):
    return [*COMMAND, "mcp", *map(str, words)]


def reference(*words):
    if not (program := os.environ.get("MCP_REFERENCE")):
        lacking("the reference server; run the tests through 'python -m tests.services.run'")
    return [program, *map(str, words)]


@contextlib.asynccontextmanager
async def started(words, **options):
    parameters = StdioServerParameters(command=words[0], args=words[1:], env=ENVIRONMENT)
    async with Client(parameters, **options) as client:
        yield Agent(client)


class Wire(subprocess.Popen):
    """A client without an SDK, which can vanish at any moment and costs next to nothing."""

    def __init__(self, words):
        super().__init__(
            words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=sys.__stderr__
        )
        self.count = 0
        about = {"name": "test", "version": "1"}
        self.send("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=about)
        self.receive()
        self.stdin.write(b'{"jsonrpc": "2.0", "method": "notifications/initialized"}\n')

    def send(self, method, **params):
        self.count += 1
        message = {"jsonrpc": "2.0", "id": self.count, "method": method, "params": params}
        self.stdin.write(json.dumps(message).encode() + b"\n")
        self.stdin.flush()

    def receive(self):
        return json.loads(self.stdout.readline())["result"]

    def call(self, tool, **arguments):
        self.send("tools/call", name=tool, arguments=arguments)
        result = self.receive()
        assert not result.get("isError"), result
        return result["content"][0]["text"]


def replacing(*pairs):
    return [{"oldText": old, "newText": new} for old, new in pairs]
