// The official TypeScript clients through a proxy that cuts their connections. SEED picks other cuts.
import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { CUTS, CuttingProxy, seeded } from "./lib/cutting-proxy.js";
import { EAGER_TO_RECONNECT, connectFor, count, oneTo } from "./lib/sdk.js";

const seed = process.env.SEED ?? 1;

async function connectThroughCuts(t, sdk, dialect, plan) {
  const proxy = await CuttingProxy.start(process.env.MCP_URL, plan);
  t.after(() => proxy.close());
  return [await connectFor(t, sdk, dialect, proxy.url, EAGER_TO_RECONNECT), proxy];
}

for (const sdk of ["2.6", "1.32"]) {
  describe(`TypeScript SDK ${sdk}`, { concurrency: true }, () => {
    test("completes 100 streaming calls with every connection cut", async (t) => {
      const [client, proxy] = await connectThroughCuts(t, sdk, "2025-11-25", seeded(seed, 3000));
      // Some calls finish before their first resume, and some are live throughout.
      await Promise.all(oneTo(100).map((k) => count(client, { n: 30 + (k % 10), interval_ms: (k % 4) * 10, pad: k })));
      t.diagnostic(`seed ${seed}, cuts ${JSON.stringify(proxy.cuts)}`);
      for (const how in CUTS) assert.ok(proxy.cuts[how] >= 30, `too few cuts by ${how}`);
    });

    test("gets every message of its listen stream with every connection cut", async (t) => {
      const [client, proxy] = await connectThroughCuts(t, sdk, "2025-11-25", seeded(seed, 3000));
      const { promise: last, resolve } = Promise.withResolvers();
      const seen = [];
      client.fallbackNotificationHandler = async ({ params }) => {
        seen.push(params.data);
        if (params.data === 100) resolve();
      };
      await client.setLoggingLevel("info");
      await client.call("notify", { n: 100, interval_ms: 5 });
      await last;
      assert.deepEqual(seen, oneTo(100));
      assert.notDeepEqual(proxy.cuts, {});
    });

    test("completes a 24 MB call though a reset destroys megabytes in flight", async (t) => {
      const plan = (_, cuts) => !cuts.reset && { how: "reset", after: 100_000, lose: 4 << 20 };
      const [client, proxy] = await connectThroughCuts(t, sdk, "2025-11-25", plan);
      await count(client, { n: 6000, pad: 4000 });
      assert.deepEqual(proxy.cuts, { reset: 1 });
    });

    for (const how in CUTS) {
      test(`makes new calls over HTTP+SSE after a cut by ${how}`, async (t) => {
        const [client, proxy] = await connectThroughCuts(t, sdk, "sse", (k) => k === 0 && { how, after: 5000 });
        const reconnected = new Promise((resolve) => proxy.on("stream", (k) => k === 1 && resolve()));
        // The call that is cut is the client's to lose: its SSE transport reconnects with no cursor.
        count(client, { n: 1, pad: 10_000 }).catch(() => {});
        await reconnected;
        await count(client, { n: 20 });
        assert.deepEqual(proxy.cuts, { [how]: 1 });
      });
    }
  });
}
