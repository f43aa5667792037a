// The Windows build under Wine. The demo server at MCP_URL is the far end of every call.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { test } from "node:test";
import { StdioClientTransport } from "sdk-1.32/client/stdio.js";
import { connect, connectOver, count } from "../../lib/sdk.js";
import { processes, until } from "../processes.js";

const { MCP_URL, WINDOWS_PROGRAM } = process.env;

/** The command lines of the processes that stand between a client and this test's demo server. */
function tree() {
  const lines = processes().map(({ line }) => line);
  return lines.filter((line) => line.includes(MCP_URL) && !line.includes(" -- "));
}

/** Serves launcher.cmd by its bare name, and opens a session whose whole tree is running. */
async function serveAndOpen(t) {
  const bridge = spawn("wine", [WINDOWS_PROGRAM, "serve", "--listen", "127.0.0.1:0", "--", "launcher", MCP_URL], {
    stdio: ["ignore", "pipe", "inherit"],
  });
  t.after(() => bridge.kill("SIGKILL"));
  const [line] = await once(createInterface(bridge.stdout), "line");
  const client = await connect("1.32", "2025-11-25", line.split(" ")[2]);
  t.after(() => client.close());
  await count(client, { n: 20 });
  await until(() => assert.match(tree().join("; "), /\/helper/));
  return [bridge, client];
}

test("connect stands for a remote server", async () => {
  const transport = new StdioClientTransport({ command: "wine", args: [WINDOWS_PROGRAM, "connect", MCP_URL], env: process.env });
  const client = await connectOver("1.32", "2025-11-25", transport, true);
  await count(client, { n: 20 });
  await client.close();
  await until(() => assert.deepEqual(tree(), []));
});

test("serve finds a .cmd script, and its whole tree ends with the session", async (t) => {
  const [, client] = await serveAndOpen(t);
  await client.transport.terminateSession();
  await until(() => assert.deepEqual(tree(), []));
});

test("the whole tree ends when serve is killed", async (t) => {
  const [bridge] = await serveAndOpen(t);
  bridge.kill("SIGKILL");
  await until(() => assert.deepEqual(tree(), []));
});
