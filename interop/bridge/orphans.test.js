// Sessions that nobody ends do not pile up processes, and none outlives `kill -9` of the program.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, symlinkSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { test } from "node:test";
import { processes, until } from "./processes.js";

const MAX_CHILDREN = 32;

test("after 1,000 abandoned sessions and kill -9, no process is left", async (t) => {
  // Every process of a child is started from this folder, so its command line shows that it is ours.
  const folder = mkdtempSync(join(tmpdir(), "orphans-"));
  t.after(() => rmSync(folder, { recursive: true }));
  symlinkSync("/bin/sleep", `${folder}/sleep`);
  symlinkSync(process.env.EVERYTHING_SERVER, `${folder}/server`);

  // Each child is a tree, with a helper that takes no notice when its input ends.
  const script = '"$0/sleep" 300 >/dev/null 2>&1 & "$0/server" --stdio --threads 1 --log off';
  const bridge = spawn(process.env.MCP_SESSION, ["serve", "--listen", "127.0.0.1:0", "--", "sh", "-c", script, folder], {
    stdio: ["ignore", "pipe", "inherit"],
  });
  t.after(() => bridge.kill("SIGKILL"));
  const [line] = await once(createInterface(bridge.stdout), "line");

  const params = { protocolVersion: "2025-11-25", capabilities: {}, clientInfo: { name: "leaver", version: "1" } };
  const body = JSON.stringify({ jsonrpc: "2.0", id: 0, method: "initialize", params });
  const headers = { "content-type": "application/json", accept: "application/json" };
  const abandonSessions = async () => {
    for (let k = 0; k < 125; k++) {
      const response = await fetch(line.split(" ")[2], { method: "POST", headers, body });
      const message = await response.json();
      assert.ok(message.result, JSON.stringify(message));
    }
  };
  await Promise.all(Array.from({ length: 8 }, abandonSessions));
  assert.equal(processes().filter(({ line }) => line.startsWith(`${folder}/server`)).length, MAX_CHILDREN);

  // Those that the program has started for itself count too.
  const own = processes().filter(({ parent }) => parent === bridge.pid);
  const isOurs = ({ pid, line }) => line.includes(folder) || own.some((other) => other.pid === pid && other.line === line);
  bridge.kill("SIGKILL");
  await until(() => assert.deepEqual(processes().filter(isOurs), []));
});
