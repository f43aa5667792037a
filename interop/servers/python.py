"""`python.py streamable|sse|stdio`: a server on the installed Python SDK with the demo's `echo` and `count`."""

import asyncio
import socket
import sys
from importlib.metadata import version

import uvicorn

if version("mcp").startswith("1."):
    from mcp.server.fastmcp import Context, FastMCP as Server
else:
    from mcp.server.mcpserver import Context, MCPServer as Server

server = Server("python")


@server.tool()
def echo(text: str) -> str:
    return text


@server.tool()
async def count(n: int, context: Context, interval_ms: int = 0) -> str:
    for step in range(1, n + 1):
        await asyncio.sleep(interval_ms / 1000)
        await context.report_progress(step, n)
    return f"counted {n}"


def listen(app, scheme, path, key=None, certificate=None):
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"listening on {scheme}{'s' if key else ''}://127.0.0.1:{listener.getsockname()[1]}/{path}", flush=True)
    tls = {"ssl_keyfile": key, "ssl_certfile": certificate}
    uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1, **tls)).run([listener])


if __name__ == "__main__":
    if sys.argv[1] == "stdio":
        sys.exit(server.run())
    app, path = (server.sse_app(), "sse") if sys.argv[1] == "sse" else (server.streamable_http_app(), "mcp")
    listen(app, "http", path)
