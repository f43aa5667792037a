// `node typescript.js KIND [KEY CERTIFICATE]`: a server on the TypeScript SDK with the demo's `echo` and `count`.
import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import http from "node:http";
import https from "node:https";
import { setTimeout as sleep } from "node:timers/promises";
import { getRequestListener } from "@hono/node-server";
import { Server as Server2, createMcpHandler } from "@modelcontextprotocol/server";
import { Server } from "sdk-1.32/server/index.js";
import { SSEServerTransport } from "sdk-1.32/server/sse.js";
import { StreamableHTTPServerTransport } from "sdk-1.32/server/streamableHttp.js";
import { CallToolRequestSchema } from "sdk-1.32/types.js";

const [kind, key, certificate] = process.argv.slice(2);
const about = [{ name: "typescript", version: "1" }, { capabilities: { tools: {} } }];
const sessions = new Map();

async function callTool({ name, arguments: { text, n, interval_ms } }, progressToken, notify, hangUp) {
  for (let progress = 1; name === "count" && progress <= n; progress++) {
    if (interval_ms) await sleep(interval_ms);
    await notify({ method: "notifications/progress", params: { progressToken, progress, total: n } });
    if (hangUp && progress % 20 === 0) await sleep(20, hangUp());
  }
  return { content: [{ type: "text", text: text ?? `counted ${n}` }] };
}

async function serve(transport) {
  const server = new Server(...about);
  server.setRequestHandler(CallToolRequestSchema, ({ params }, extra) =>
    callTool(params, params._meta.progressToken, extra.sendNotification, extra.closeSSEStream),
  );
  await server.connect(transport);
  return transport;
}

const events = [];
const eventStore = {
  storeEvent: async (stream, message) => String(events.push({ stream, message }) - 1),
  async replayEventsAfter(last, { send }) {
    const { stream } = events[last];
    for (let id = Number(last) + 1; id < events.length; id++) {
      if (events[id].stream === stream && events[id].message.jsonrpc) await send(String(id), events[id].message);
    }
    return stream;
  },
};

const streamable = (settings) => async (request, response) => {
  const transport =
    sessions.get(request.headers["mcp-session-id"]) ??
    (await serve(
      new StreamableHTTPServerTransport({
        sessionIdGenerator: randomUUID,
        onsessioninitialized: (id) => sessions.set(id, transport),
        ...settings,
      }),
    ));
  await transport.handleRequest(request, response);
};

const kinds = {
  current: getRequestListener(
    createMcpHandler(() => {
      const server = new Server2(...about);
      server.setRequestHandler("tools/call", ({ params }, { mcpReq }) =>
        callTool(params, mcpReq._meta.progressToken, mcpReq.notify),
      );
      return server;
    }).fetch,
  ),
  session: streamable({}),
  // It closes each call's stream now and then, and the client must come back for the rest.
  polling: streamable({ eventStore, retryInterval: 1 }),
  async sse(request, response) {
    const session = sessions.get(new URL(request.url, "http://localhost").searchParams.get("sessionId"));
    if (session) return session.handlePostMessage(request, response);
    if (request.method !== "GET") return response.writeHead(404).end();
    const transport = new SSEServerTransport("/messages", response);
    sessions.set(transport.sessionId, transport);
    await serve(transport);
  },
};

const listener = key
  ? https.createServer({ key: readFileSync(key), cert: readFileSync(certificate) }, kinds[kind])
  : http.createServer(kinds[kind]);
listener.listen(0, "127.0.0.1", () =>
  console.log(`listening on ${key ? "https" : "http"}://127.0.0.1:${listener.address().port}/mcp`),
);
