// The official TypeScript clients behind one interface, and the call that every check makes.
import assert from "node:assert/strict";

const load = (sdk, file) => import(sdk === "2.6" ? "@modelcontextprotocol/client" : `sdk-${sdk}/client/${file}.js`);

/** Connects release `sdk` to `url`. `dialect` is "sse", or the revision to speak over Streamable HTTP. */
export async function connect(sdk, dialect, url, transportOptions, capabilities) {
  const Transport =
    dialect === "sse"
      ? (await load(sdk, "sse")).SSEClientTransport
      : (await load(sdk, "streamableHttp")).StreamableHTTPClientTransport;
  return connectOver(sdk, dialect, new Transport(new URL(url), transportOptions), dialect === "sse", capabilities);
}

/** As `connect`, over any transport. `oneStream` says that it carries every message on one stream. */
export async function connectOver(sdk, dialect, transport, oneStream, capabilities = {}) {
  const { Client } = await load(sdk, "index");
  const options = { capabilities, ...(sdk === "2.6" && negotiation(dialect)) };
  const client = new Client({ name: "interop", version: sdk }, options);
  await client.connect(transport);
  const callTool = (params, options) =>
    sdk === "2.6" ? client.callTool(params, options) : client.callTool(params, undefined, options);
  const send = sdk !== "2.6" && oneStream ? withOwnProgressTokens(client, callTool) : callTool;
  client.call = async (name, args, options) => {
    const result = await send({ name, arguments: args }, options);
    assert.ok(!result.isError, JSON.stringify(result));
    assert.equal(result.content.length, 1);
    return result.content[0].text;
  };
  return client;
}

// Only 2.x lets its user choose; each 1.x release offers the newest revision that it knows.
function negotiation(dialect) {
  if (dialect === "sse") return {};
  if (dialect === "2026-07-28") return { versionNegotiation: { mode: "auto" } };
  return { supportedProtocolVersions: [dialect] };
}

// On one stream, 1.x handles a response at once but notifications a tick later, by when it has dropped the call's
// `onprogress`. Whatever the server, progress that shares a read with the response reaches only a client-wide handler.
function withOwnProgressTokens(client, callTool) {
  const listeners = [];
  client.removeNotificationHandler("notifications/progress");
  client.fallbackNotificationHandler = async ({ params }) => listeners[params.progressToken](params);
  return (params, { onprogress, ...options } = {}) =>
    callTool({ ...params, _meta: onprogress && { progressToken: listeners.push(onprogress) - 1 } }, options);
}

/** As `connect`, for the length of the test `t`. */
export async function connectFor(t, ...args) {
  const client = await connect(...args);
  t.after(() => client.close());
  return client;
}

/** Transport options: the default number of retries, without the default second's wait before each. */
export const EAGER_TO_RECONNECT = {
  reconnectionOptions: { initialReconnectionDelay: 10, maxReconnectionDelay: 1000, reconnectionDelayGrowFactor: 2, maxRetries: 2 },
};

export const oneTo = (n) => Array.from({ length: n }, (_, i) => i + 1);

/** Calls `count`, and asserts that each of its progress events came once and in order, and then its result. */
export async function count(client, args) {
  const seen = [];
  const onprogress = ({ progress, total, message }) => seen.push(`${progress}/${total} ${message?.length ?? 0}`);
  const text = await client.call("count", args, { onprogress, timeout: 120_000 });
  assert.deepEqual(seen, oneTo(args.n).map((k) => `${k}/${args.n} ${args.pad ?? 0}`));
  assert.equal(text, `counted ${args.n}`);
}
