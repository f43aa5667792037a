"""The installed Python SDK, in each dialect that it speaks, against the server at MCP_URL."""

import asyncio
import json
import os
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


for transport, revision, connection in clients():
    asyncio.run(asyncio.wait_for(check(connection, revision), 120))
    print(f"ok: Python SDK {SDK} over {transport} at {revision}")
