// A host's calls go through `mcp-session connect`, a proxy that cuts every stream, and `serve` at MCP_URL.
import assert from "node:assert/strict";
import { test } from "node:test";
import { CUTS, CuttingProxy, seeded } from "../lib/cutting-proxy.js";
import { connectOver, count, oneTo } from "../lib/sdk.js";
import { stdioTo } from "./host.js";

test("1,000 streaming calls lose and repeat nothing", async (t) => {
  const seed = process.env.SEED ?? 1;
  const proxy = await CuttingProxy.start(process.env.MCP_URL, seeded(seed, 3000));
  t.after(() => proxy.close());
  const client = await connectOver("1.32", "2025-11-25", await stdioTo("1.32", proxy.url), true);
  t.after(() => client.close());

  const callTenTimes = async (k) => {
    for (const round of oneTo(10)) await count(client, { n: 20 + round, interval_ms: k % 4, pad: k });
  };
  await Promise.all(oneTo(100).map(callTenTimes));
  t.diagnostic(`seed ${seed}, cuts ${JSON.stringify(proxy.cuts)}`);
  for (const how in CUTS) assert.ok(proxy.cuts[how] >= 300, `too few cuts by ${how}`);
});
