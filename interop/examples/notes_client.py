"""The Python SDK, in both eras, against the notes server at MCP_URL."""

import asyncio
import os

import httpx2
import mcp
from mcp.client.streamable_http import streamable_http_client


async def check(**settings):
    headers = {"Authorization": f"Bearer {os.environ['TOKEN']}"}
    async with httpx2.AsyncClient(headers=headers, timeout=120) as http:
        transport = streamable_http_client(os.environ["MCP_URL"], http_client=http)
        async with mcp.Client(transport, **settings) as client:
            # The SDK checks this result against the tool's output schema.
            written = await client.call_tool("write", {"title": "list", "text": "milk"})
            uri = written.structured_content["uri"]
            assert (await client.read_resource(uri)).contents[0].text == "milk"
            assert [note.name for note in (await client.list_resources()).resources] == ["list"]
            assert (await client.get_prompt("summary", {"uri": uri})).messages[1].content.resource.text == "milk"
            assert (await client.call_tool("chart", {})).content[0].mime_type == "image/svg+xml"


asyncio.run(check())
asyncio.run(check(mode="legacy"))
