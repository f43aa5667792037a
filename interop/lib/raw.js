// Bare requests to MCP_URL, for loads that an SDK is too slow or too well behaved to make.
import assert from "node:assert/strict";
import { once } from "node:events";
import http from "node:http";
import net from "node:net";

export const url = process.env.MCP_URL;
const { host, hostname, port, pathname } = new URL(url);
const JSON_HEADERS = { "content-type": "application/json", accept: "application/json, text/event-stream" };

/** Resolves to the response once its head has come. The body is left unread. */
export async function request(method, headers, message) {
  const sent = http.request(url, { method, headers: { ...JSON_HEADERS, ...headers } }).end(message);
  const [response] = await once(sent, "response");
  return response;
}

export const dial = () => net.connect({ host: hostname, port, noDelay: true });

/** A request as it goes on the wire. */
export function wire(method, headers, body = "") {
  const length = headers["transfer-encoding"] ? {} : { "content-length": Buffer.byteLength(body) };
  const fields = Object.entries({ host, ...JSON_HEADERS, ...length, ...headers });
  return `${method} ${pathname} HTTP/1.1\r\n${fields.map(([name, value]) => `${name}: ${value}\r\n`).join("")}\r\n${body}`;
}

/** Sends one request for each set of headers, all at once on one connection, and returns the text of the responses. */
export async function pipeline(method, headerSets, body) {
  const socket = dial();
  const last = { ...headerSets.at(-1), connection: "close" };
  socket.write(headerSets.with(-1, last).map((headers) => wire(method, headers, body)).join(""));
  return Buffer.concat(await socket.toArray()).toString();
}

const jsonrpc = (fields) => JSON.stringify({ jsonrpc: "2.0", ...fields });

export const toolCall = (name, args, _meta) =>
  jsonrpc({ id: 1, method: "tools/call", params: { name, arguments: args, _meta } });

export const INITIALIZE = jsonrpc({
  id: 0,
  method: "initialize",
  params: { protocolVersion: "2025-11-25", capabilities: {}, clientInfo: { name: "raw", version: "1" } },
});

/** Sends `initialize` alone, and returns the headers that name the new session. */
export async function initialize() {
  const response = await request("POST", {}, INITIALIZE);
  await once(response.resume(), "end");
  assert.equal(response.statusCode, 200);
  return { "mcp-session-id": response.headers["mcp-session-id"] };
}

export async function openSession() {
  const session = await initialize();
  (await request("POST", session, jsonrpc({ method: "notifications/initialized" }))).resume();
  return session;
}

/** Starts a `count` call at 2026-07-28. */
export function countStateless(args) {
  const headers = { "mcp-protocol-version": "2026-07-28", "mcp-method": "tools/call", "mcp-name": "count" };
  const meta = {
    progressToken: 1,
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
  };
  return request("POST", headers, toolCall("count", args, meta));
}
