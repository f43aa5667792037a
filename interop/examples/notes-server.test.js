// The official clients against the example at NOTES_SERVER.
import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { generateKeyPairSync, sign } from "node:crypto";
import { once } from "node:events";
import { mkdtempSync } from "node:fs";
import http from "node:http";
import { after, test } from "node:test";
import { promisify } from "node:util";
import { connectFor, oneTo } from "../lib/sdk.js";
import { startServer, until } from "./support.js";

const { NOTES_SERVER, PYTHON, SCRATCH } = process.env;
const PUBLIC_URL = "https://notes.example.com/mcp";
const CLIENTS = [["2.6", "2026-07-28"], ["2.6", "2025-11-25"], ["1.32", "2025-11-25"]];

// The issuer publishes its key, and the tests sign their own tokens with it.
const { publicKey, privateKey } = generateKeyPairSync("ed25519");
const site = http.createServer((request, response) => {
  const keys = [{ ...publicKey.export({ format: "jwk" }), kid: "1" }];
  response.setHeader("content-type", "application/json");
  response.end(JSON.stringify(request.url === "/keys" ? { keys } : { issuer, jwks_uri: `${issuer}/keys` }));
});
await once(site.listen(0, "127.0.0.1"), "listening");
const issuer = `http://127.0.0.1:${site.address().port}`;

function token(sub) {
  const claims = { iss: issuer, aud: PUBLIC_URL, sub, exp: Math.floor(Date.now() / 1000) + 3600 };
  const signed = [{ alg: "EdDSA", kid: "1" }, claims].map((part) => Buffer.from(JSON.stringify(part)).toString("base64url")).join(".");
  return `${signed}.${sign(null, Buffer.from(signed), privateKey).toString("base64url")}`;
}

const folder = mkdtempSync(`${SCRATCH}/notes.`);
const start = (address) => startServer(NOTES_SERVER, [address, PUBLIC_URL, issuer, folder]);
let server = await start("127.0.0.1:0");
after(() => {
  server.kill();
  site.close();
  site.closeAllConnections();
});

/** A client whose `heard` has the method and URI of each change that it has been told of. */
async function connectAs(t, user, [sdk, dialect], options) {
  const requestInit = { headers: { authorization: `Bearer ${token(user)}` } };
  const client = await connectFor(t, sdk, dialect, server.url, { requestInit, ...options });
  client.heard = [];
  client.fallbackNotificationHandler = async ({ method, params }) => client.heard.push(params?.uri ?? method);
  client.write = async (title, text = "") => (await client.callTool({ name: "write", arguments: { title, text } })).structuredContent;
  client.watch = (uri) =>
    dialect === "2026-07-28" ? client.listen({ resourcesListChanged: true, resourceSubscriptions: [uri] }) : client.subscribeResource({ uri });
  return client;
}

test("a request with no token is sent to the issuer", async () => {
  const refused = await fetch(server.url, { method: "POST", headers: { "content-type": "application/json" }, body: "{}" });
  assert.equal(refused.status, 401);
  const { pathname } = new URL(/resource_metadata="(.*?)"/.exec(refused.headers.get("www-authenticate"))[1]);
  assert.deepEqual((await (await fetch(new URL(pathname, server.url))).json()).authorization_servers, [issuer]);
});

for (const kind of CLIENTS) {
  const name = `client ${kind.join(" at ")}`;

  test(`${name} uses the tools, resources and prompt`, async (t) => {
    const client = await connectAs(t, `writer ${name}`, kind);
    const [write, chart] = (await client.listTools()).tools;
    assert.deepEqual([write.inputSchema.required, write.outputSchema.required], [["title", "text"], ["uri", "title", "text"]]);
    assert.equal(chart.annotations.readOnlyHint, true);
    assert.match((await client.callTool({ name: "write", arguments: { title: "", text: "" } })).content[0].text, /`title`/);

    const { uri } = await client.write("first", "milk");
    assert.equal((await client.readResource({ uri })).contents[0].text, "milk");
    assert.equal((await client.getPrompt({ name: "summary", arguments: { uri } })).messages[1].content.resource.text, "milk");
    assert.equal((await client.listResourceTemplates()).resourceTemplates[0].uriTemplate, "notes://{number}");
    const [image] = (await client.callTool({ name: "chart" })).content;
    assert.match(Buffer.from(image.data, "base64").toString(), /<rect y="0" width="4"/);

    const titles = oneTo(25).map(String);
    for (const title of titles) await client.write(title);
    // Release 2 follows the pages by itself.
    const listed = [];
    let cursor;
    do {
      const page = await client.listResources(cursor && { cursor });
      listed.push(...page.resources.map(({ name }) => name));
      cursor = page.nextCursor;
    } while (cursor);
    assert.deepEqual(listed, ["first", ...titles]);
  });

  test(`${name} reads, watches and hears of its own user's notes alone`, async (t) => {
    const [alice, bob] = [await connectAs(t, `alice ${name}`, kind), await connectAs(t, `bob ${name}`, kind)];
    const [hers, his] = [(await alice.write("diary")).uri, (await bob.write("diary")).uri];
    await assert.rejects(bob.readResource({ uri: hers }), /not found/i);
    await assert.rejects(bob.watch(hers), /not found/i);
    await Promise.all([alice.watch(hers), bob.watch(his)]);

    // Changes come in order, so whoever has heard of their own last one has heard of all before it.
    const changeAndHear = async (client, uri) => {
      await client.write("diary", "more");
      await until(() => client.heard.includes(uri));
      return client.heard.splice(0);
    };
    await changeAndHear(bob, his);
    await changeAndHear(alice, hers);
    assert.deepEqual(await changeAndHear(bob, his), ["notifications/resources/list_changed", his]);
  });
}

test("the Python client uses it in both eras", async () => {
  const env = { ...process.env, MCP_URL: server.url, TOKEN: token("python") };
  await promisify(execFile)(PYTHON, ["interop/examples/notes_client.py"], { env });
});

test("one user's flood of calls is refused, and another user's call is not", async (t) => {
  const [heavy, light] = [await connectAs(t, "heavy", CLIENTS[0]), await connectAs(t, "light", CLIENTS[0])];
  const outcomes = await Promise.allSettled(oneTo(200).map(() => heavy.callTool({ name: "chart" })));
  const refused = outcomes.filter(({ reason }) => /too many requests/.test(reason)).length;
  assert.ok(refused > 0 && refused <= 140, `${refused} were refused`);
  assert.equal((await light.write("still")).title, "still");
});

test("health and metrics need no token", async () => {
  assert.equal((await fetch(new URL("/health", server.url))).status, 200);
  assert.match(await (await fetch(new URL("/metrics", server.url))).text(), /mcp_method_name="tools\/call"/);
});

test("SIGTERM drains it, and a session and its subscription outlast the restart", async (t) => {
  const reconnectionOptions = { initialReconnectionDelay: 50, maxReconnectionDelay: 200, reconnectionDelayGrowFactor: 2, maxRetries: 1000 };
  const client = await connectAs(t, "carol", CLIENTS[1], { reconnectionOptions });
  const { uri } = await client.write("plans", "before");
  await client.watch(uri);
  const session = client.transport.sessionId;

  server.kill("SIGTERM");
  assert.deepEqual(await once(server, "exit"), [0, null]);
  server = await start(new URL(server.url).host);

  assert.equal((await client.readResource({ uri })).contents[0].text, "before");
  await client.write("plans", "after");
  await until(() => client.heard.includes(uri));
  assert.equal(client.transport.sessionId, session);
});
