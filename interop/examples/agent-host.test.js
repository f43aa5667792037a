// The example at AGENT_HOST against servers on the official SDKs, over stdio and HTTP and in both eras.
import assert from "node:assert/strict";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { after, test } from "node:test";
import { start, startServer } from "./support.js";

const { AGENT_HOST, PYTHON, SCRATCH } = process.env;
const TYPESCRIPT = "interop/examples/server.js";

const [current, session] = await Promise.all(["current", "session"].map((kind) => startServer("node", [TYPESCRIPT, kind])));
const mcpServers = {
  broken: { command: `${SCRATCH}/no-such-program` },
  current: { url: current.url },
  python: { command: PYTHON, args: ["interop/servers/python.py", "stdio"] },
  session: { url: session.url },
  stdio: { command: "node", args: [TYPESCRIPT, "stdio"] },
};
writeFileSync(`${SCRATCH}/mcp.json`, JSON.stringify({ mcpServers }));
const host = start(AGENT_HOST, [`${SCRATCH}/mcp.json`], { HOME: SCRATCH });
const type = (line) => host.stdin.write(`${line}\n`);
after(() => [host, current, session].forEach((child) => child.kill()));

test("a server that cannot start is left out", () => host.expect(/^broken is left out: .*no-such-program/));

for (const name of ["current", "session", "stdio"]) {
  test(`${name}: every page of tools is listed, and again after a change`, async () => {
    await host.expect(RegExp(`^${name} has "show" "greet" "grow"$`));
    type(`${name} grow {}`);
    await host.expect(RegExp(`^${name} has "show" "greet" "grow" "grown"$`));
  });

  test(`${name}: text, images and resources are read`, async () => {
    type(`${name} show {}`);
    await host.expect(/^text: "a pixel"$/);
    await host.expect(/^image: 3 bytes of "image\/png"$/);
    await host.expect(/^resource "test:\/\/embedded": "inside"$/);
    type(`${name} test://blob`);
    await host.expect(/^resource "test:\/\/blob": 3 bytes$/);
  });

  test(`${name}: a question is answered`, async () => {
    type(`${name} greet {}`);
    await host.expect(/^question: "Who are you\?"$/);
    type(`{"name": "Ada"}`);
    await host.expect(/^text: "Hello, Ada"$/);
  });
}

test("a Python server is listed and called", async () => {
  await host.expect(/^python has "echo" "count"$/);
  type(`python echo {"text": "hello"}`);
  await host.expect(/^text: "hello"$/);
});

test("the host ends with its input", async () => {
  host.stdin.end();
  assert.deepEqual(await once(host, "exit"), [0, null]);
});
