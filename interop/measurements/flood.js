// 200,000 handshakes are abandoned after `initialize`, while real clients come and go.
import assert from "node:assert/strict";
import { once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import { initialize, request, url } from "../lib/raw.js";
import { connect, count } from "../lib/sdk.js";
import { peakRssMiB, rssMiB } from "../lib/server-process.js";

const HANDSHAKES = 200_000;
const SESSION_CAP = 100_000;
const inParallel = (work) => Promise.all(Array.from({ length: 32 }, work));

let visits = 0;
async function visit() {
  const client = await connect("2.6", "2025-11-25", url);
  await count(client, { n: 10 });
  await client.transport.terminateSession();
  await client.close();
  visits++;
}

const resident = await connect("2.6", "2025-11-25", url);
const before = rssMiB();
const started = Date.now();
const abandoned = [];
let sent = 0;
let halfway;
await Promise.all([
  inParallel(async () => {
    while (sent++ < HANDSHAKES) {
      if (abandoned.push(await initialize()) === SESSION_CAP) halfway = rssMiB();
    }
  }),
  (async () => {
    for (; sent < HANDSHAKES; await sleep(500)) await visit();
  })(),
]);
const seconds = (Date.now() - started) / 1000;
await visit();
await count(resident, { n: 10 });
await resident.close();
const peak = peakRssMiB();

// Newest first, so that the live ones are counted before they can expire.
let alive = 0;
await inParallel(async () => {
  while (abandoned.length) {
    const response = await request("DELETE", abandoned.pop());
    await once(response.resume(), "end");
    if (response.statusCode !== 404) alive++;
  }
});

console.log(`${HANDSHAKES} handshakes in ${seconds.toFixed(0)} s left ${alive} sessions; all ${visits} real clients got in`);
console.log(`RSS ${before.toFixed(1)} MiB before, ${halfway.toFixed(1)} halfway, ${peak.toFixed(1)} at the peak`);
assert.ok(alive <= SESSION_CAP);
