// 200,000 handshakes are abandoned after `initialize`, while real clients come and go.
import assert from "node:assert/strict";
import { INITIALIZE, pipeline, url } from "../lib/raw.js";
import { connect, count } from "../lib/sdk.js";
import { peakRssMiB, rssMiB } from "../lib/server-process.js";

const HANDSHAKES = 200_000;
const SESSION_CAP = 100_000;
const BATCH = 2000;

async function visit() {
  const client = await connect("2.6", "2025-11-25", url);
  await count(client, { n: 10 });
  await client.transport.terminateSession();
  await client.close();
}

const resident = await connect("2.6", "2025-11-25", url);
const before = rssMiB();
const started = Date.now();
const abandoned = [];
let halfway;
while (abandoned.length < HANDSHAKES) {
  const [responses] = await Promise.all([pipeline("POST", Array(BATCH).fill({}), INITIALIZE), visit()]);
  const ids = responses.match(/(?<=mcp-session-id: )\S+/gi);
  assert.equal(ids.length, BATCH);
  if (abandoned.push(...ids) === SESSION_CAP) halfway = rssMiB();
}
const seconds = (Date.now() - started) / 1000;
await count(resident, { n: 10 });
await resident.close();
const peak = peakRssMiB();

// Newest first, so that the live ones are counted before they can expire.
let alive = 0;
while (abandoned.length) {
  const responses = await pipeline("DELETE", abandoned.splice(-BATCH).map((id) => ({ "mcp-session-id": id })));
  const statuses = responses.match(/(?<=HTTP\/1\.1 )\d+/g);
  assert.equal(statuses.length, BATCH);
  alive += statuses.filter((status) => status !== "404").length;
}

console.log(`${HANDSHAKES} handshakes in ${seconds.toFixed(0)} s left ${alive} sessions; all ${HANDSHAKES / BATCH} real clients got in`);
console.log(`RSS ${before.toFixed(1)} MiB before, ${halfway.toFixed(1)} halfway, ${peak.toFixed(1)} at the peak`);
assert.ok(alive <= SESSION_CAP);
