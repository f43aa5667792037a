// `node server.js current|session|stdio`: a server on the TypeScript SDK with all that the agent host can use.
// `current` speaks 2026-07-28, and the others have a handshake.
import { randomUUID } from "node:crypto";
import http from "node:http";
import { getRequestListener } from "@hono/node-server";
import { Server as Server2, createMcpHandler, inputRequired } from "@modelcontextprotocol/server";
import { Server } from "sdk-1.32/server/index.js";
import { StdioServerTransport } from "sdk-1.32/server/stdio.js";
import { StreamableHTTPServerTransport } from "sdk-1.32/server/streamableHttp.js";
import { CallToolRequestSchema, ListToolsRequestSchema, ReadResourceRequestSchema } from "sdk-1.32/types.js";

const about = [{ name: "typescript", version: "1" }, { capabilities: { tools: { listChanged: true }, resources: {} } }];
const question = { message: "Who are you?", requestedSchema: { type: "object", properties: { name: { type: "string" } } } };
const tools = ["show", "greet", "grow"];
const text = (text) => ({ type: "text", text });

/** Each page has one tool. */
function listTools({ params }) {
  const index = Number(params?.cursor ?? 0);
  const nextCursor = index + 1 < tools.length ? String(index + 1) : undefined;
  return { tools: [{ name: tools[index], inputSchema: { type: "object" } }], nextCursor };
}

const readResource = ({ params: { uri } }) => ({ contents: [{ uri, blob: "AQID" }] });

async function callTool(name, { answer, announce }) {
  if (name === "greet") return { content: [text(`Hello, ${(await answer()).content.name}`)] };
  if (name === "grow") {
    tools.push("grown");
    await announce();
    return { content: [] };
  }
  const resource = { uri: "test://embedded", text: "inside" };
  return { content: [text("a pixel"), { type: "image", mimeType: "image/png", data: "AQID" }, { type: "resource", resource }] };
}

async function serveWithHandshake(transport) {
  const server = new Server(...about);
  const means = { answer: () => server.elicitInput(question), announce: () => server.sendToolListChanged() };
  server.setRequestHandler(ListToolsRequestSchema, listTools);
  server.setRequestHandler(ReadResourceRequestSchema, readResource);
  server.setRequestHandler(CallToolRequestSchema, ({ params }) => callTool(params.name, means));
  await server.connect(transport);
  return transport;
}

const current = createMcpHandler(() => {
  const server = new Server2(...about);
  server.setRequestHandler("tools/list", listTools);
  server.setRequestHandler("resources/read", readResource);
  server.setRequestHandler("tools/call", ({ params }, { mcpReq }) => {
    const answer = mcpReq.inputResponses?.who;
    if (params.name === "greet" && !answer) return inputRequired({ inputRequests: { who: inputRequired.elicit(question) } });
    return callTool(params.name, { answer: () => answer, announce: () => current.notify.toolsChanged() });
  });
  return server;
});

function listen(handler) {
  const listener = http.createServer(handler);
  listener.listen(0, "127.0.0.1", () => console.log(`listening on http://127.0.0.1:${listener.address().port}/mcp`));
}

const kinds = {
  current: () => listen(getRequestListener(current.fetch)),
  stdio: () => serveWithHandshake(new StdioServerTransport()),
  async session() {
    const transport = await serveWithHandshake(new StreamableHTTPServerTransport({ sessionIdGenerator: randomUUID }));
    listen((request, response) => transport.handleRequest(request, response));
  },
};
await kinds[process.argv[2]]();
