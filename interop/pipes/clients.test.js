// The TypeScript SDKs against the demo server: over stdio, and over a WebSocket to MCP_URL.
import assert from "node:assert/strict";
import { test } from "node:test";
import { connectOver, count } from "../lib/sdk.js";

const { EVERYTHING_SERVER: command, RUNTIME, MCP_URL } = process.env;

async function stdio(sdk) {
  const module = await import(sdk === "2.6" ? "@modelcontextprotocol/client/stdio" : `sdk-${sdk}/client/stdio.js`);
  return new module.StdioClientTransport({ command, args: ["--stdio", "--runtime", RUNTIME] });
}

// 2.x has no WebSocket transport of its own, but takes that of 1.x.
async function WebSocket() {
  const { WebSocketClientTransport } = await import("sdk-1.32/client/websocket.js");
  return new WebSocketClientTransport(new URL(MCP_URL.replace("http", "ws")));
}

for (const [sdk, revision, transport] of [
  ["2.6", "2026-07-28", stdio],
  ["2.6", "2025-11-25", stdio],
  ["1.32", "2025-11-25", stdio],
  ["1.4", "2024-11-05", stdio],
  ["2.6", "2026-07-28", WebSocket],
  ["1.32", "2025-11-25", WebSocket],
]) {
  test(`TypeScript SDK ${sdk} gets progress and a result over ${transport.name} at ${revision}`, async (t) => {
    const client = await connectOver(sdk, revision, await transport(sdk), true);
    t.after(() => client.close());
    const errors = [];
    client.onerror = (error) => errors.push(error);

    assert.equal(JSON.parse(await client.call("request_info", {})).protocol_version, revision);
    await count(client, { n: 200 });
    const text = "é\n".repeat(100_000);
    assert.equal(await client.call("echo", { text }), text);
    assert.deepEqual(errors, []);
  });
}
