// Each TypeScript SDK in each dialect that it speaks, and the Inspector, against the server at MCP_URL.
import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { describe, test } from "node:test";
import { promisify } from "node:util";
import { connectFor, count } from "./lib/sdk.js";

const url = process.env.MCP_URL;

for (const [sdk, dialect, version = dialect] of [
  ["2.6", "2026-07-28"],
  ["2.6", "2025-11-25"],
  ["2.6", "2025-06-18"],
  ["2.6", "2025-03-26"],
  ["2.6", "sse", "2025-11-25"],
  ["1.32", "2025-11-25"],
  ["1.32", "sse", "2025-11-25"],
  ["1.10", "2024-11-05"],
  ["1.10", "sse", "2024-11-05"],
  ["1.4", "sse", "2024-11-05"],
]) {
  const transport = dialect === "sse" ? "HTTP+SSE" : "Streamable HTTP";
  test(`TypeScript SDK ${sdk} gets progress and a result over ${transport} at ${version}`, async (t) => {
    const client = await connectFor(t, sdk, dialect, url);
    const errors = [];
    client.onerror = (error) => errors.push(error);

    const info = JSON.parse(await client.call("request_info", {}));
    assert.equal(info.protocol_version, version);
    assert.equal(info.session_id === null, version === "2026-07-28");
    assert.ok((await client.listTools()).tools.some((tool) => tool.name === "count"));
    await count(client, { n: 20 });
    await count(client, { n: 5, interval_ms: 10 });
    assert.deepEqual(errors, []);
  });
}

describe("the Inspector", { concurrency: 2 }, () => {
  for (const transport of ["http", "sse"]) {
    const inspect = async (...args) => {
      const { stdout } = await promisify(execFile)("mcp-inspector", ["--cli", url, "--transport", transport, ...args]);
      return JSON.parse(stdout);
    };
    test(`lists and calls tools over ${transport}`, async () => {
      const { tools } = await inspect("--method", "tools/list");
      assert.ok(tools.some((tool) => tool.name === "echo"));
      const { content } = await inspect("--method", "tools/call", "--tool-name", "echo", "--tool-arg", "text=héllo");
      assert.deepEqual(content, [{ type: "text", text: "héllo" }]);
    });
  }
});
