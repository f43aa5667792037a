// The TypeScript SDK's client of the Tasks extension, against the server at MCP_URL.
import assert from "node:assert/strict";
import { test } from "node:test";
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { TasksClientExtension } from "@modelcontextprotocol/client/ext/tasks";

/** Calls a tool, and gives the client's extension and the ID of the task that the call has become. */
async function start(t, name, args) {
  const tasks = new TasksClientExtension();
  const options = { capabilities: { elicitation: {} }, extensions: [tasks], versionNegotiation: { mode: "auto" } };
  const client = new Client({ name: "interop", version: "1" }, options);
  await client.connect(new StreamableHTTPClientTransport(new URL(process.env.MCP_URL)));
  t.after(() => client.close());
  const outcome = await tasks.callTool({ name, arguments: args });
  assert.equal(outcome.kind, "task");
  return [tasks, outcome.task.taskId];
}

test("a slow call becomes a task with its progress as the status", async (t) => {
  const [tasks, id] = await start(t, "count", { n: 1_000_000, interval_ms: 20 });
  const onUpdate = ({ status, statusMessage }) => status === "working" && /^\d+ of 1000000$/.test(statusMessage) && tasks.cancel(id);
  assert.equal((await tasks.waitFor(id, { onUpdate })).status, "cancelled");
});

test("a task asks its question, and gives its result", async (t) => {
  const [tasks, id] = await start(t, "confirm_delete", { filename: "a.txt" });
  const onUpdate = ({ inputRequests = {} }) =>
    Promise.all(Object.keys(inputRequests).map((key) => tasks.update(id, { [key]: { action: "decline" } })));
  const { result } = await tasks.waitFor(id, { onUpdate });
  assert.equal(result.content[0].text, 'a.txt: {"action":"decline"}');
});

test("a task fails with its call's error", async (t) => {
  const [tasks, id] = await start(t, "protocol_error_job", {});
  assert.equal((await tasks.waitFor(id)).error.code, -32603);
});
