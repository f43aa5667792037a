// Server CPU time for a request, and for one ten times its size. Linear work gives about 10, quadratic about 100.
import assert from "node:assert/strict";
import { once } from "node:events";
import { setImmediate } from "node:timers/promises";
import { dial, openSession, toolCall, wire } from "../lib/raw.js";
import { cpuMs } from "../lib/server-process.js";

const session = await openSession();
const textOf = (size) => 'é "quoted" text\n'.repeat(size / 20); // 20 bytes as JSON

function echoRequest(text, { headers, chunked } = {}) {
  let body = toolCall("echo", { text });
  if (chunked) body = `${body.replace(/./g, "1\r\n$&\r\n")}0\r\n\r\n`;
  const fields = { connection: "close", ...session, ...headers, ...(chunked && { "transfer-encoding": "chunked" }) };
  return { bytes: Buffer.from(wire("POST", fields, body)), expected: JSON.stringify(text) };
}

async function exchange({ bytes, expected }, piece) {
  const socket = dial();
  const reply = socket.toArray();
  await once(socket, "connect");
  for (let at = 0; at < bytes.length; at += piece) {
    await new Promise((resolve) => socket.write(bytes.subarray(at, at + piece), resolve));
    await setImmediate();
  }
  assert.ok(bodyOf(Buffer.concat(await reply)).includes(expected));
}

function bodyOf(response) {
  let at = response.indexOf("\r\n\r\n") + 4;
  if (!/transfer-encoding: chunked/i.test(response.subarray(0, at))) return response.subarray(at).toString();
  const chunks = [];
  for (let size; size !== 0; at += size + 2) {
    const start = response.indexOf("\r\n", at) + 2;
    size = parseInt(response.subarray(at, start), 16);
    assert.ok(size >= 0, "the response is cut short");
    chunks.push(response.subarray((at = start), start + size));
  }
  return Buffer.concat(chunks).toString();
}

// Repeats until the clock's 10 ms tick is a small part of the total.
async function msPerRequest(request, piece) {
  const before = cpuMs();
  let requests = 0;
  for (; cpuMs() - before < 300; requests++) await exchange(request, piece);
  return (cpuMs() - before) / requests;
}

for (const [name, size, piece, build] of [
  ["a head, one byte a write", 6_000, 1, (size) => echoRequest("hi", { headers: { "x-pad": "x".repeat(size) } })],
  ["a body, one byte a write", 20_000, 1, (size) => echoRequest(textOf(size))],
  ["a body, 100 bytes a write", 1e6, 100, (size) => echoRequest(textOf(size))],
  ["a body in one-byte chunks", 1e5, Infinity, (size) => echoRequest("x".repeat(size), { chunked: true })],
  ["a body sent at once", 3e6, Infinity, (size) => echoRequest(textOf(size))],
]) {
  const small = await msPerRequest(build(size), piece);
  const large = await msPerRequest(build(size * 10), piece);
  const ratio = large / small;
  console.log(`${name}: ${size / 1000} kB ${small.toFixed(1)} ms, ${size / 100} kB ${large.toFixed(1)} ms, ratio ${ratio.toFixed(1)}`);
  if (ratio > 25) process.exitCode = 1;
}
