"""The installed Python SDK uses the servers of servers.json, which `mcp-session serve` has at MCP_URL."""

import asyncio
import json
import os
from contextlib import asynccontextmanager
from importlib.metadata import version

import mcp
from mcp.client import streamable_http

SDK = version("mcp")


@asynccontextmanager
async def session_over(transport):
    async with transport as streams, mcp.ClientSession(*streams[:2]) as session:
        await session.initialize()
        yield session


def clients(server):
    url = os.environ["MCP_URL"].replace("/mcp", f"/{server}/mcp")
    connect = mcp.StdioServerParameters(command=os.environ["MCP_SESSION"], args=["connect", url])
    if SDK.startswith("1."):
        yield "serve", session_over(streamable_http.streamablehttp_client(url))
        yield "connect", session_over(mcp.stdio_client(connect))
    else:
        yield "serve", mcp.Client(url)
        yield "connect", mcp.Client(mcp.stdio_client(connect))


async def check_everything(connection):
    steps = []

    async def on_progress(progress, total, message):
        steps.append(progress)

    async with connection as client:
        result = await client.call_tool("echo", {"message": "hello"})
        assert result.content[0].text == "Echo: hello", result
        arguments = {"duration": 0.3, "steps": 3}
        await client.call_tool("trigger-long-running-operation", arguments, progress_callback=on_progress)
        assert steps == [1, 2, 3], steps


async def check_time(connection):
    async with connection as client:
        result = await client.call_tool("get_current_time", {"timezone": "Asia/Tokyo"})
        assert json.loads(result.content[0].text)["timezone"] == "Asia/Tokyo", result


for server, check in [("everything", check_everything), ("time", check_time)]:
    for via, connection in clients(server):
        asyncio.run(asyncio.wait_for(check(connection), 120))
        print(f"ok: Python SDK {SDK} uses {server} through {via}")
