// A reader stalls on a 512 MiB stream, and later reads it all.
import assert from "node:assert/strict";
import { createInterface } from "node:readline";
import { countStateless, openSession, request, toolCall } from "../lib/raw.js";
import { idle, peakRssMiB, rssMiB } from "../lib/server-process.js";

const args = { n: 512 * 1024, pad: 1024 };
const session = await openSession();

for (const [dialect, start] of [
  ["stateless", () => countStateless(args)],
  ["in a session", () => request("POST", session, toolCall("count", args, { progressToken: 1 }))],
]) {
  const before = rssMiB();
  const response = await start();
  await idle();
  const stalled = rssMiB() - before;

  let events = 0;
  let result;
  for await (const line of createInterface({ input: response })) {
    if (!line.includes("{")) continue;
    const message = JSON.parse(line.slice("data:".length));
    if (message.params) assert.equal(message.params.progress, ++events);
    else ({ result } = message);
  }
  assert.equal(events, args.n);
  assert.equal(result.content[0].text, `counted ${args.n}`);

  const peak = peakRssMiB() - before;
  console.log(`${dialect}: RSS +${stalled.toFixed(1)} MiB while stalled, +${peak.toFixed(1)} MiB at the peak of reading on`);
  assert.ok(stalled < 32);
}
