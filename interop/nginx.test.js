// Clients of the nginx at MCP_URL.
import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { connectFor, count } from "./lib/sdk.js";

const url = process.env.MCP_URL;

describe(`behind nginx at ${new URL(url).pathname}`, { concurrency: true }, () => {
  for (const dialect of ["2026-07-28", "2025-11-25", "sse"]) {
    test(`${dialect}: a call completes`, async (t) => {
      await count(await connectFor(t, "2.6", dialect, url), { n: 1000, pad: 100 });
    });

    // The call takes 20 minutes, and in the time allowed writes too little to fill one of nginx's 4 KiB buffers.
    test(`${dialect}: progress arrives while the call is running`, async (t) => {
      const client = await connectFor(t, "2.6", dialect, url);
      const { promise: first, resolve: onprogress } = Promise.withResolvers();
      const stop = new AbortController();
      const call = client.call("count", { n: 600, interval_ms: 2000 }, { onprogress, signal: stop.signal, timeout: 30_000 });
      assert.equal((await Promise.race([first, call])).progress, 1);

      // Sees the cancellation out before the client closes, or the server's shutdown would wait for this call.
      const send = t.mock.method(client.transport, "send");
      stop.abort();
      await assert.rejects(call);
      await Promise.all(send.mock.calls.map(({ result }) => result));
    });
  }
});
