// The official TypeScript clients against demo servers that keep their sessions in a store, and are killed.
// KILLS sets how often.
import assert from "node:assert/strict";
import { spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import net from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { connectFor, oneTo } from "./lib/sdk.js";

const KILLS = Number(process.env.KILLS ?? 6);
const RUNTIMES = ["tokio", "smol", "std"];
const PERSISTENT = {
  reconnectionOptions: { initialReconnectionDelay: 20, maxReconnectionDelay: 200, reconnectionDelayGrowFactor: 1.5, maxRetries: 1000 },
};

async function freePort() {
  const probe = net.createServer().listen(0, "127.0.0.1");
  await once(probe, "listening");
  const { port } = probe.address();
  await once(probe.close(), "close");
  return port;
}

/** Runs `program` until the end of the test `t`. Resolves, once `port` accepts, to a function that kills it. */
async function run(t, port, program, ...args) {
  const child = spawn(program, args.map(String), { stdio: "ignore" });
  const exited = once(child, "exit");
  const kill = () => (child.kill("SIGKILL"), exited);
  t.after(kill);
  for (;; await sleep(10)) {
    assert.equal(child.exitCode, null, `${program} did not start`);
    const socket = net.connect(port, "127.0.0.1");
    if (await once(socket, "connect").then(() => socket.destroy(), () => false)) return kill;
  }
}

const startNode = (t, port, turn, ...flags) =>
  run(t, port, process.env.EVERYTHING_SERVER, "--listen", `127.0.0.1:${port}`, "--runtime", RUNTIMES[turn % 3], ...flags);

function scratch() {
  const folder = mkdtempSync(join(tmpdir(), "store-"));
  process.on("exit", () => rmSync(folder, { recursive: true }));
  return folder;
}

async function startValkey(t) {
  const port = await freePort();
  const durable = ["--dir", scratch(), "--appendonly", "yes", "--appendfsync", "always"];
  await run(t, port, "valkey-server", "--bind", "127.0.0.1", "--port", port, "--save", "", ...durable);
  return `redis://127.0.0.1:${port}`;
}

/** Repeats `attempt` while the server says to, or is not there. */
async function persist(attempt) {
  for (;; await sleep(20)) {
    try {
      return await attempt();
    } catch (error) {
      if (!/try again shortly|fetch failed/.test(error.message)) throw error;
    }
  }
}

/** Starts a long `count`. `died` checks that it ends in an error, after just the events that the store has. */
async function startCounting(client, url, args) {
  const { promise: flowing, resolve } = Promise.withResolvers();
  const [seen, cursors] = [[], []];
  const onprogress = ({ progress }) => resolve(seen.push(progress));
  const options = { onprogress, onresumptiontoken: (cursor) => cursors.push(cursor), timeout: 120_000 };
  const call = persist(() => client.call("count", { n: 100_000_000, ...args }, options));
  await Promise.race([flowing, call]);
  const failed = assert.rejects(call, /restarted during the call/);
  return async function died() {
    await failed;
    const headers = { accept: "text/event-stream", "mcp-session-id": client.transport.sessionId, "last-event-id": cursors[0] };
    let stored = "";
    while (!stored.includes("restarted")) stored = await (await fetch(url, { headers })).text();
    assert.deepEqual(seen, oneTo(stored.match(/notifications\/progress/g).length));
  };
}

const STORES = {
  "a file": async (t) => ["--store", join(scratch(), "sessions")],
  Valkey: async (t) => ["--store", await startValkey(t), "--lease-ms", 500],
};

for (const [name, prepare] of Object.entries(STORES)) {
  test(`with ${name}, clients keep their sessions and get each stored event once, over ${KILLS} kills`, async (t) => {
    const [port, flags] = [await freePort(), await prepare(t)];
    const url = `http://127.0.0.1:${port}/mcp`;
    let kill = await startNode(t, port, 0, ...flags);
    const clients = await Promise.all(["2.6", "1.32"].map((sdk) => persist(() => connectFor(t, sdk, "2025-11-25", url, PERSISTENT))));
    const sessions = clients.map((client) => client.transport.sessionId);
    for (const turn of oneTo(KILLS)) {
      const deaths = await Promise.all(clients.map((client) => startCounting(client, url, { interval_ms: 1 })));
      await sleep(Math.random() * 60);
      await kill();
      kill = await startNode(t, port, turn, ...flags);
      await Promise.all(deaths.map((died) => died()));
    }
    const named = async (client) => JSON.parse(await persist(() => client.call("request_info", {}))).session_id;
    assert.deepEqual(await Promise.all(clients.map(named)), sessions);
  });
}

test("three nodes behind round-robin nginx", async (t) => {
  const [store, folder, front] = [await startValkey(t), scratch(), await freePort()];
  const ports = [await freePort(), await freePort(), await freePort()];
  const kills = await Promise.all(ports.map((port, turn) => startNode(t, port, turn, "--store", store)));
  const upstream = `upstream nodes { ${ports.map((port) => `server 127.0.0.1:${port};`).join(" ")} }`;
  const fields = { "@PORT@": front, "@PREFIX@": "", "@SERVER@": "http://nodes", "http {": `http { ${upstream}` };
  const template = readFileSync(new URL("nginx.conf", import.meta.url), "utf8");
  const config = template.replace(/@\w+@|http \{/g, (field) => fields[field]);
  writeFileSync(join(folder, "nginx.conf"), config.replace("proxy_pass", "proxy_set_header Host $http_host; $&"));
  await run(t, front, "nginx", "-e", "stderr", "-p", folder, "-c", "nginx.conf");
  const url = `http://127.0.0.1:${front}/mcp`;

  for (const checks of ["conformance", "cuts"]) {
    await t.test(`pass ${checks}.test.js`, () => {
      const file = new URL(`${checks}.test.js`, import.meta.url).pathname;
      const env = { ...process.env, MCP_URL: url };
      const { status, stdout } = spawnSync("node", ["--no-warnings", "--test-reporter", "spec", file], { env });
      assert.equal(status, 0, String(stdout));
    });
  }

  await t.test("carry on without one of them", async (t) => {
    // Its handshake goes straight to the node that is to die, which then owns its session.
    const isFirst = (options) => !new Headers(options.headers).has("mcp-session-id");
    const steer = (to, options) => fetch(isFirst(options) ? `http://127.0.0.1:${ports[0]}/mcp` : to, options);
    const client = await connectFor(t, "2.6", "2025-11-25", url, { ...PERSISTENT, fetch: steer });
    const died = await startCounting(client, url, { interval_ms: 1 });
    await kills[0]();
    await died();
    assert.equal(await client.call("echo", { text: "on" }), "on");
  });
});
