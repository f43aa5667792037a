// Ten minutes of clients that come, go and are cut off. Finished streams and dropped HTTP+SSE sessions are kept for five
// minutes, so memory climbs for that long by design, and must be flat from the seventh minute on.
import assert from "node:assert/strict";
import { once } from "node:events";
import http from "node:http";
import { setTimeout as sleep } from "node:timers/promises";
import { CuttingProxy, seeded } from "../lib/cutting-proxy.js";
import { countStateless, initialize, url } from "../lib/raw.js";
import { EAGER_TO_RECONNECT, connect, count } from "../lib/sdk.js";
import { descriptors, rssMiB } from "../lib/server-process.js";

const MINUTES = Number(process.env.MINUTES ?? 10);
const call = { n: 30, pad: 100, interval_ms: 1 };
const descriptorsBefore = descriptors();
const proxy = await CuttingProxy.start(url, seeded(1, 6000));
const resident = await connect("2.6", "2025-11-25", proxy.url, EAGER_TO_RECONNECT);

const activities = {
  "calls in one long session": () => count(resident, call),
  async "short sessions"() {
    const client = await connect("2.6", "2025-11-25", proxy.url, EAGER_TO_RECONNECT);
    await count(client, call);
    await client.transport.terminateSession();
    await client.close();
  },
  async "dropped HTTP+SSE sessions"() {
    const client = await connect("2.6", "sse", url);
    await count(client, call);
    await client.close();
  },
  async "stateless calls cut short"() {
    const response = await countStateless({ n: 1e6, interval_ms: 1 });
    await once(response, "data");
    response.socket.resetAndDestroy();
    response.destroy();
  },
  "abandoned handshakes": initialize,
};

// Each starts four times a second whether or not the last has ended, so the load is the same in every minute.
const done = {};
const running = new Set();
const pace = setInterval(() => {
  for (const [name, activity] of Object.entries(activities)) {
    const run = activity().then(() => {
      done[name] = (done[name] ?? 0) + 1;
      running.delete(run);
    });
    running.add(run);
  }
}, 250);

const rss = [];
for (let minute = 1; minute <= MINUTES; minute++) {
  await sleep(60_000);
  rss[minute] = rssMiB();
  console.log(`minute ${minute}: RSS ${rss[minute].toFixed(1)} MiB, ${descriptors()} descriptors`);
}
clearInterval(pace);
await Promise.all(running);
await resident.close();
proxy.close();
http.globalAgent.destroy();
for (let waited = 0; descriptors() > descriptorsBefore && waited < 120; waited++) await sleep(1000);

console.log(done, "cuts:", proxy.cuts);
console.log(`descriptors: ${descriptorsBefore} before, ${descriptors()} after`);
assert.equal(descriptors(), descriptorsBefore);
// A leak would add as much in these three minutes as in any three of the first five.
assert.ok(rss[MINUTES] - rss[MINUTES - 3] < 0.1 * (rss[5] - rss[2]) + 0.5, "memory is still growing");
