// One heavy user fills a shared limit at its default size, while a light user must lose nothing and get no refusal.
// The argument names the load. The server requires a bearer token, which is the user's name.
import assert from "node:assert/strict";
import { once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import { INITIALIZE, dial, pipeline, request, toolCall, url, wire } from "../lib/raw.js";
import { cpuMs, idle, peakRssMiB, rssMiB, virtualMiB } from "../lib/server-process.js";

const as = (user, headers = {}) => ({ authorization: `Bearer ${user}`, ...headers });
const HEAVY = as("heavy");
const INITIALIZED = JSON.stringify({ jsonrpc: "2.0", method: "notifications/initialized" });
const LARGE_INITIALIZE = INITIALIZE.replace('"raw"', `"${"x".repeat(250_000)}"`);
const times = (count, make) => Array.from({ length: count }, (_, index) => make(index));
const sessionIds = (responses) => responses.match(/(?<=mcp-session-id: )\S+/gi) ?? [];

async function fetchText(method, headers, body) {
  const response = await request(method, headers, body);
  return { status: response.statusCode, headers: response.headers, text: Buffer.concat(await response.toArray()).toString() };
}

/** Gives the headers of a new session, or nothing if the server refuses it. */
async function open(user, initialize = INITIALIZE, pause = 0) {
  const opened = await fetchText("POST", user, initialize);
  if (opened.status !== 200) return;
  const session = { ...user, "mcp-session-id": opened.headers["mcp-session-id"] };
  if (pause) await sleep(pause);
  const { status } = await fetchText("POST", session, INITIALIZED);
  // The heavy user pays for the light one's sessions, and may do so with its newest.
  if (user !== HEAVY) assert.equal(status, 202);
  return session;
}

/** Writes `bytes` on a connection that stays open, and reads nothing. */
async function stall(bytes) {
  const socket = dial().on("error", () => {}).pause();
  await new Promise((resolve) => socket.write(bytes, resolve));
  return socket;
}

/** Opens `count` finished sessions, each for the user that `userOf` gives. */
async function abandon(count, userOf) {
  const sessions = [];
  while (sessions.length < count) {
    const users = times(Math.min(2000, count - sessions.length), (index) => as(userOf(sessions.length + index)));
    const ids = sessionIds(await pipeline("POST", users, INITIALIZE));
    const opened = users.map((user, index) => ({ ...user, "mcp-session-id": ids[index] }));
    await pipeline("POST", opened, INITIALIZED);
    sessions.push(...opened);
  }
  return sessions;
}

const LOADS = {
  async replay() {
    const session = await open(HEAVY);
    const echo = toolCall("echo", { text: "x".repeat(200_000) });
    for (let done = 0; done < 1400; done++) assert.equal((await fetchText("POST", session, echo)).status, 200);
  },

  async unread() {
    const endless = toolCall("count", { n: 1e6, pad: 4000 }, { progressToken: 1 });
    for (let sessions = 0; sessions < 17; sessions++) {
      const session = await open(HEAVY);
      if (!session) break;
      await Promise.all(times(256, async () => (await request("POST", session, endless)).destroy()));
    }
    await idle();
  },

  async loop() {
    for (let sent = 0; sent < 110_000; sent += 2000) await pipeline("POST", Array(2000).fill(HEAVY), INITIALIZE);
    for (let sent = 0; sent < 1200; sent++) assert.ok(await open(HEAVY, LARGE_INITIALIZE));
  },

  async batches() {
    const batch = `[${Array(256).fill(toolCall("count", { n: 1, interval_ms: 600_000 }))}]`;
    for (let sent = 0; sent < 400; sent++) await stall(wire("POST", HEAVY, batch));
    // Smaller ones take the last places.
    for (let sent = 0; sent < 256; sent++) await stall(wire("POST", HEAVY, toolCall("count", { n: 1, interval_ms: 600_000 })));
    await idle();
  },

  async uploads() {
    const upload = Buffer.from(wire("POST", HEAVY, " ".repeat(21 << 20)).slice(0, -1));
    for (let sent = 0; sent < 52; sent++) await stall(upload);
  },

  async open() {
    for (let opened = 0; opened < 1100; opened++) {
      const session = await open(HEAVY, LARGE_INITIALIZE);
      if (session) await stall(wire("GET", session));
    }
  },

  async abandoned() {
    // They are older than the light user's session, which this load opens afterwards.
    await abandon(100_000, (index) => `gone${index % 50_000}`);
    const newcomers = times(200, async (index) => {
      await sleep(index * 20);
      assert.ok(await open(as(`new${index}`), INITIALIZE, 200));
    });
    await Promise.all(newcomers);
  },

  async lists() {
    const batch = `[${Array(256).fill('{"jsonrpc":"2.0","id":1,"method":"tools/list"}')}]`;
    await fetchText("POST", HEAVY, '{"jsonrpc":"2.0","id":1,"method":"tools/list"}');
    for (const accept of ["application/json, text/event-stream", "application/json"]) {
      await stall(wire("POST", { ...HEAVY, accept }, batch));
    }
  },

  async websockets() {
    const echo = toolCall("echo", { text: "x".repeat(1e6) });
    for (let opened = 0; opened < 500; opened++) {
      const socket = new WebSocket(url.replace("http", "ws"), { protocols: ["mcp"], headers: HEAVY });
      await once(socket, "open");
      socket.send(echo);
      await once(socket, "message");
    }
    await idle();
    console.log(`500 idle WebSockets: RSS ${rssMiB().toFixed(0)} MiB`);
    assert.ok(rssMiB() < 64);
  },

  async frames() {
    const key = Buffer.alloc(16).toString("base64");
    const upgrade = { ...HEAVY, connection: "Upgrade", upgrade: "websocket", "sec-websocket-version": "13", "sec-websocket-key": key };
    // A masked text frame that declares 31 MiB, and its first byte.
    const start = Buffer.from([0x81, 0xff, 0, 0, 0, 0, 0x01, 0xf0, 0, 0, 0, 0, 0, 0, 0x20]);
    const before = virtualMiB();
    for (let opened = 0; opened < 200; opened++) {
      const socket = dial();
      socket.write(wire("GET", upgrade));
      assert.match(String(await once(socket, "data")), /^HTTP\/1.1 101/);
      socket.write(start);
    }
    await idle();
    const reserved = virtualMiB() - before;
    console.log(`200 frames that declare 31 MiB each: ${reserved.toFixed(0)} MiB more is reserved`);
    assert.ok(reserved < 1024);
  },

  async principals() {
    const echo = toolCall("echo", { text: "hello" });
    const costAmong = async (sessions) => {
      const before = cpuMs();
      for (let sent = 0; sent < 200_000; sent += 2000) {
        await pipeline("POST", times(2000, (index) => sessions[((sent + index) * 7919) % sessions.length]), echo);
      }
      return ((cpuMs() - before) * 1000) / 200_000;
    };
    const few = await abandon(100, (index) => `few${index}`);
    const costOfFew = await costAmong(few);
    const costOfMany = await costAmong([...few, ...(await abandon(99_800, (index) => `many${index}`))]);
    console.log(`a call costs ${costOfFew.toFixed(1)} µs among 100 principals, and ${costOfMany.toFixed(1)} among 99,900`);
  },
};

/** Reads the 30 events of a call, and gives a check that they can all be replayed. */
async function countToThirty(session) {
  const { status, text } = await fetchText("POST", session, toolCall("count", { n: 30 }, { progressToken: 1 }));
  assert.equal(status, 200);
  const first = /(?<=^id: ).*/m.exec(text)[0];
  return async () => {
    const replayed = await fetchText("GET", { ...session, "last-event-id": first });
    assert.equal(replayed.text.match(/notifications\/progress/g)?.length, 30);
    assert.match(replayed.text, /counted 30/);
  };
}

const [name] = process.argv.slice(2);
const resident = await open(as("light"));
const checkReplay = await countToThirty(resident);

// The light user goes on meanwhile, and for a moment after the load is in place.
let isLoaded = false;
let visits = 0;
let slowest = 0;
const visiting = (async () => {
  for (let last = 0; last < 10; last += isLoaded, visits++) {
    const started = performance.now();
    assert.equal((await fetchText("POST", resident, toolCall("echo", { text: "hi" }))).status, 200);
    slowest = Math.max(slowest, performance.now() - started);
    const session = await open(as("light"));
    assert.ok(session, "the light user could not open a session");
    await (await countToThirty(session))();
    await fetchText("DELETE", session);
    await sleep(last ? 50 : 2500);
  }
})();
await Promise.all([LOADS[name]().then(() => (isLoaded = true)), visiting]);
await checkReplay();

console.log(`${name}: the light user lost nothing in ${visits} visits, and waited ${slowest.toFixed(0)} ms at most; peak RSS ${peakRssMiB().toFixed(0)} MiB`);
assert.ok(peakRssMiB() < 2048);
process.exit();
