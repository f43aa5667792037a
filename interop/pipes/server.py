"""`server.py stdio|websocket`: the Python SDK's server on a pipe."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "servers"))
from python import listen, server


async def websocket_app(scope, receive, send):
    from mcp.server.websocket import websocket_server

    if scope["type"] == "websocket":
        async with websocket_server(scope, receive, send) as streams:
            await server._mcp_server.run(*streams, server._mcp_server.create_initialization_options())


if sys.argv[1] == "stdio":
    server.run()
else:
    listen(websocket_app, "ws", "mcp", *sys.argv[2:])
