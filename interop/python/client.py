"""The installed Python SDK, in each dialect that it speaks, against the server at MCP_URL.

`client.py pipes` speaks stdio and WebSocket instead.
"""

import asyncio
import json
import os
import sys
from contextlib import asynccontextmanager
from importlib.metadata import version

import mcp
from mcp.client import streamable_http
from mcp.client.sse import sse_client

URL = os.environ["MCP_URL"]
SDK = version("mcp")


@asynccontextmanager
async def session_over(transport):
    async with transport as streams, mcp.ClientSession(*streams[:2]) as session:
        await session.initialize()
        yield session


def clients():
    if SDK.startswith("1."):
        yield "Streamable HTTP", "2025-03-26", session_over(streamable_http.streamablehttp_client(URL))
        yield "HTTP+SSE", "2025-03-26", session_over(sse_client(URL))
    else:
        yield "Streamable HTTP", "2026-07-28", mcp.Client(URL)
        yield "Streamable HTTP", "2025-11-25", mcp.Client(URL, mode="legacy")
        yield "HTTP+SSE", "2025-11-25", mcp.Client(sse_client(URL), mode="legacy")


def pipe_clients():
    arguments = ["--stdio", "--runtime", os.environ["RUNTIME"]]
    program = mcp.StdioServerParameters(command=os.environ["EVERYTHING_SERVER"], args=arguments)
    if SDK.startswith("1."):
        from mcp.client.websocket import websocket_client

        yield "stdio", "2025-11-25", session_over(mcp.stdio_client(program))
        yield "WebSocket", "2025-11-25", session_over(websocket_client(URL.replace("http", "ws")))
    else:
        yield "stdio", "2026-07-28", mcp.Client(mcp.stdio_client(program))
        yield "stdio", "2025-11-25", mcp.Client(mcp.stdio_client(program), mode="legacy")


async def check(connection, revision):
    seen = []

    async def on_progress(progress, total, message):
        seen.append((progress, total, message))

    async with connection as client:
        info = json.loads((await client.call_tool("request_info", {})).content[0].text)
        assert info["protocol_version"] == revision, info
        result = await client.call_tool("count", {"n": 20, "pad": 2}, progress_callback=on_progress)
        assert seen == [(k, 20, "xx") for k in range(1, 21)], seen
        assert [content.text for content in result.content] == ["counted 20"], result


for transport, revision, connection in pipe_clients() if "pipes" in sys.argv else clients():
    asyncio.run(asyncio.wait_for(check(connection, revision), 120))
    print(f"ok: Python SDK {SDK} over {transport} at {revision}")
