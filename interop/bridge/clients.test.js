// The official TypeScript clients use the servers of servers.json, which `mcp-session serve` has at MCP_URL.
import assert from "node:assert/strict";
import { test } from "node:test";
import { connect, connectOver } from "../lib/sdk.js";
import { stdioTo } from "./host.js";

const urlOf = (server) => new URL(`/${server}/mcp`, process.env.MCP_URL).href;

async function open(t, sdk, dialect, via, server, capabilities) {
  const client = await (via === "connect"
    ? connectOver(sdk, dialect, await stdioTo(sdk, urlOf(server)), true, capabilities)
    : connect(sdk, dialect, urlOf(server), undefined, capabilities));
  t.after(() => client.close());
  return client;
}

const CLIENTS = [
  ["2.6", "2026-07-28", "serve"],
  ["2.6", "2025-11-25", "serve"],
  ["1.10", "2024-11-05", "serve"],
  ["1.4", "sse", "serve"],
  ["2.6", "2026-07-28", "connect"],
  ["1.32", "2025-11-25", "connect"],
];

for (const [sdk, dialect, via] of CLIENTS) {
  test(`SDK ${sdk} at ${dialect}, through ${via}, uses an npm server and a PyPI server`, async (t) => {
    const [everything, time] = await Promise.all([
      open(t, sdk, dialect, via, "everything", { sampling: {} }),
      open(t, sdk, dialect, via, "time"),
    ]);
    assert.equal(everything.getServerVersion().name, "mcp-servers/everything");
    assert.equal(await everything.call("echo", { message: "hello" }), "Echo: hello");

    const steps = [];
    const onprogress = ({ progress }) => steps.push(progress);
    await everything.call("trigger-long-running-operation", { duration: 0.3, steps: 3 }, { onprogress });
    // 2.6 drops progress that it reads together with the result.
    assert.deepEqual(steps.slice(0, 2), [1, 2]);

    let asked = 0;
    const sample = async () => ({ model: "test", role: "assistant", content: { type: "text", text: `answer ${++asked}` } });
    if (sdk === "2.6") everything.setRequestHandler("sampling/createMessage", sample);
    else everything.fallbackRequestHandler = sample;
    assert.match(await everything.call("trigger-sampling-request", { prompt: "why?" }), /answer 1/);
    assert.equal(asked, 1);

    assert.equal(time.getServerVersion().name, "mcp-time");
    assert.equal(JSON.parse(await time.call("get_current_time", { timezone: "Asia/Tokyo" })).timezone, "Asia/Tokyo");
  });
}
