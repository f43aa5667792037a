// The official TypeScript clients against mcp-session-workers, in workerd.
import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import http from "node:http";
import { after, before, describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { WebSocketClientTransport } from "sdk-1.32/client/websocket.js";
import { startIssuer } from "../lib/issuer.js";
import { connectFor, connectOver, count, oneTo } from "../lib/sdk.js";
import { Workerd } from "./workerd.js";

const LATEST = "2025-11-25";
const PERSISTENT = {
  reconnectionOptions: { initialReconnectionDelay: 50, maxReconnectionDelay: 200, reconnectionDelayGrowFactor: 2, maxRetries: 1000 },
};
const STATELESS = { "io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {} };
const RESOURCE = "https://fixture.test/mcp";
const by = (name) => ({ authorization: `Bearer token-of-${name}` });
const info = async (client) => JSON.parse(await client.call("info", {}));

async function start(t, vars, name = "fixture") {
  const workerd = await Workerd.start(name, vars);
  t.after(() => workerd.kill());
  return workerd;
}

async function connect(t, url, dialect, options) {
  if (dialect !== "ws") return connectFor(t, "2.6", dialect, url, options);
  const client = await connectOver("1.32", dialect, new WebSocketClientTransport(new URL(url.replace("http", "ws"))), true);
  t.after(() => client.close());
  return client;
}

async function until(holds, interval = 50) {
  for (const deadline = Date.now() + 120_000; !(await holds()); await sleep(interval)) {
    assert.ok(Date.now() < deadline, `never true: ${holds}`);
  }
}

function post(url, headers, message) {
  const json = { "content-type": "application/json", accept: "application/json, text/event-stream" };
  return fetch(url, { method: "POST", headers: { ...json, ...headers }, body: JSON.stringify({ jsonrpc: "2.0", id: 1, ...message }) });
}
const toolCall = (name, args = {}, _meta) => ({ method: "tools/call", params: { name, arguments: args, _meta } });
const textOf = async (response) => JSON.parse(/\{"jsonrpc".*"result".*/.exec(await response.text())[0]).result.content[0].text;

/** A session with no listen stream, so that its object can sleep. */
async function open(url, headers, { capabilities = {}, name = "raw" } = {}) {
  const params = { protocolVersion: LATEST, capabilities, clientInfo: { name, version: "1" } };
  const response = await post(url, headers, { method: "initialize", params });
  await response.text();
  const session = { ...headers, "mcp-session-id": response.headers.get("mcp-session-id") };
  assert.equal((await post(url, session, { id: undefined, method: "notifications/initialized" })).status, 202);
  return session;
}

/** Gives a function that reads an event stream up to the next match of a pattern. */
function reader(t, response) {
  const chunks = response.body.pipeThrough(new TextDecoderStream()).getReader();
  t.after(() => chunks.cancel().catch(() => {}));
  let text = "";
  return async (pattern) => {
    while (!pattern.test(text)) text += (await chunks.read()).value ?? assert.fail(`${pattern} is not in ${text}`);
    const match = pattern.exec(text);
    text = text.slice(match.index + match[0].length);
    return match;
  };
}
const listen = async (t, url, headers) => reader(t, await fetch(url, { headers: { accept: "text/event-stream", ...headers } }));

describe("Workers", { concurrency: true }, () => {
  describe("a running Worker", { concurrency: false }, () => {
    let workerd, url;
    before(async () => ({ url } = workerd = await Workerd.start("fixture")));
    after(() => workerd.kill());

    test("serves stateless and sessionless calls with no object", async (t) => {
      await count(await connect(t, url, "2026-07-28"), { n: 3, interval_ms: 30 });
      assert.equal(await textOf(await post(url, {}, toolCall("echo", { text: "alone" }))), "alone");
      assert.equal(workerd.objects, 0);
    });

    test("enforces a tool's schema, and takes text as JavaScript cuts it", async () => {
      assert.match(await textOf(await post(url, {}, toolCall("count", { n: 2e6 }))), /`n`.*maximum/);
      assert.equal(await textOf(await post(url, {}, toolCall("echo", { text: "🚀".slice(0, 1) + "\u2028" }))), "\ufffd\u2028");
    });

    test("serves prompts and templates", async (t) => {
      const client = await connect(t, url, LATEST);
      assert.equal((await client.getPrompt({ name: "say", arguments: { text: "hi" } })).messages[0].content.text, "hi");
      assert.equal((await client.readResource({ uri: "echo://a%20b" })).contents[0].text, "a b");
    });

    test("merges the router's capabilities with the configuration's", async (t) => {
      const client = await connect(t, url, LATEST);
      assert.deepEqual(client.getServerCapabilities().resources, { subscribe: true, listChanged: true });
    });

    test("fails a request at once if its answer is refused", { timeout: 120_000 }, async (t) => {
      const session = await open(url);
      const read = reader(t, await post(url, session, toolCall("ping")));
      const { id } = JSON.parse((await read(/(\{.*"ping".*)\n/))[1]);
      const headers = { ...session, "content-type": "application/json", "content-length": 5 << 20 };
      const answer = http.request(url, { method: "POST", headers });
      answer.write(`{"jsonrpc":"2.0","id":${id},"result":{"text":"`);
      assert.equal((await once(answer, "response"))[0].statusCode, 413);
      answer.on("error", () => {}).destroy();
      await read(/message_bytes/);
    });

    test("guards a subscription with one route in both eras", async (t) => {
      const socket = new WebSocket(url.replace("http", "ws"));
      t.after(() => socket.close());
      await once(socket, "open");
      const params = { notifications: { resourceSubscriptions: ["echo://open", "echo://secret"] }, _meta: STATELESS };
      socket.send(JSON.stringify({ jsonrpc: "2.0", id: 1, method: "subscriptions/listen", params }));
      assert.match((await once(socket, "message"))[0].data, /not yours/);
      const subscribe = { method: "resources/subscribe", params: { uri: "echo://secret" } };
      assert.match(await (await post(url, await open(url), subscribe)).text(), /not yours/);
    });

    test("gives each large reply of a batch its turn", async () => {
      const body = JSON.stringify(oneTo(8).map((id) => ({ jsonrpc: "2.0", id, ...toolCall("large", { pad: 1e6 }) })));
      const headers = { "content-type": "application/json", accept: "application/json, text/event-stream" };
      const text = await (await fetch(url, { method: "POST", headers, body })).text();
      assert.deepEqual(text.match(/"x+"/g).map(({ length }) => length), Array(8).fill(1e6 + 2));
    });

    test("promises no announcement where none can reach, and sends none from there", async (t) => {
      const stateless = (method, params) =>
        post(url, { "mcp-protocol-version": "2026-07-28", "mcp-method": method }, { method, params: { ...params, _meta: STATELESS } });
      assert.deepEqual((await (await stateless("server/discover")).json()).result.capabilities.tools, {});
      const read = reader(t, await stateless("subscriptions/listen", { notifications: { toolsListChanged: true } }));
      assert.deepEqual(JSON.parse((await read(/(\{.*acknowledged.*)\n/))[1]).params.notifications, {});
      assert.match(await (await post(url, {}, toolCall("announce"))).text(), /nobody to announce/);
    });

    for (const dialect of ["2026-07-28", LATEST, "2025-06-18", "2025-03-26", "sse", "ws"]) {
      test(`serves tools and progress over ${dialect}`, async (t) => {
        const client = await connect(t, url, dialect);
        assert.ok((await client.listTools()).tools.some(({ name }) => name === "echo"));
        assert.equal(await client.call("echo", { text: "héllo\n" }), "héllo\n");
        await Promise.all([count(client, { n: 5, interval_ms: 20 }), count(client, { n: 300, pad: 2000 })]);
        const { session, version } = await info(client);
        assert.equal(version, dialect.startsWith("20") ? dialect : LATEST);
        assert.equal(session === null, dialect === "2026-07-28");
      });
    }

    for (const dialect of ["2026-07-28", LATEST, "sse", "ws"]) {
      test(`cancels a call over ${dialect}`, async (t) => {
        const [client, abort] = [await connect(t, url, dialect), new AbortController()];
        const { cancellations } = await info(client);
        await assert.rejects(client.call("hang", {}, { signal: abort.signal, onprogress: () => abort.abort() }));
        await until(async () => (await info(client)).cancellations === cancellations + 1);
      });
    }

    for (const dialect of [LATEST, "sse", "ws"]) {
      test(`sends requests and session messages over ${dialect}`, async (t) => {
        const [client, seen] = [await connect(t, url, dialect), []];
        assert.equal(await client.call("ping", {}), "{}");
        client.fallbackNotificationHandler = async ({ params }) => seen.push(params.data);
        await client.call("notify", { n: 20 });
        await until(() => seen.length >= 20);
        assert.deepEqual(seen, oneTo(20));
      });
    }

    test("finds a session's object from every carrier", async () => {
      const id = (await open(url))["mcp-session-id"];
      const call = toolCall("info");
      for (const [query, headers, message] of [
        ["", { "mcp-session-id": id }, call],
        ["", { "x-connection-id": id.toUpperCase() }, call],
        [`?sessionId=${id}`, {}, call],
        ["", {}, { ...call, connection_id: id }],
        ["", {}, { ...call, params: { ...call.params, connection_id: id } }],
      ]) {
        assert.equal(JSON.parse(await textOf(await post(url + query, headers, message))).session, id);
      }
    });

    test("gives an EventSource whose session is gone a new one, and stores neither ID", async (t) => {
      const gone = randomUUID();
      assert.equal((await post(url, { "mcp-session-id": gone }, toolCall("info"))).status, 404);
      const read = await listen(t, `${url}?sessionId=${gone}`);
      const [, id] = await read(/sessionId=(.*)\n/);
      assert.equal((await post(`${url}?sessionId=${id}`, {}, toolCall("echo", { text: "found" }))).status, 202);
      await read(/found/);
      assert.deepEqual([gone, id, "found"].map((text) => workerd.stores(text)), [false, false, true]);
    });

    test("keeps a session to its principal, and stores no token", async () => {
      const session = await open(url, by("alice"));
      const seen = JSON.parse(await textOf(await post(url, session, toolCall("info"))));
      assert.deepEqual([seen.principal, seen.claims], ["alice", { motto: "ça va" }]);
      assert.ok(seen.headers.includes("authorization") && !seen.headers.includes("x-mcp-session-ticket"));
      const ticket = encodeURIComponent(JSON.stringify({ identity: { principal: "alice", claims: null }, holds: "Named" }));
      assert.equal((await post(url, { ...session, ...by("bob"), "x-mcp-session-ticket": ticket }, toolCall("info"))).status, 404);
      assert.equal((await post(url, { ...session, authorization: "Bearer x" }, toolCall("info"))).status, 401);
      assert.deepEqual([workerd.stores("alice"), workerd.stores("token-of")], [true, false]);
    });

    test("frees the storage of a session that is deleted", async () => {
      const session = await open(url, {}, { name: "short-lived" });
      assert.ok(workerd.stores("short-lived"));
      assert.equal((await fetch(url, { method: "DELETE", headers: session })).status, 200);
      assert.equal((await post(url, session, toolCall("info"))).status, 404);
      await until(() => !workerd.stores("short-lived"));
    });

    test("refuses another origin, another path and a message past the limit", async () => {
      assert.equal((await post(url, { origin: "https://other.example" }, toolCall("info"))).status, 403);
      assert.equal((await post(`${url}x`, {}, toolCall("info"))).status, 404);
      const body = Buffer.alloc((4 << 20) + 1);
      for (const declared of [true, false]) {
        const headers = { "content-type": "application/json", ...(declared && { "content-length": body.length }) };
        const request = http.request(url, { method: "POST", headers });
        if (declared) request.flushHeaders();
        else request.write(body);
        assert.equal((await once(request, "response"))[0].statusCode, 413);
        request.on("error", () => {}).destroy();
      }
    });
  });

  describe("a runtime that is killed and restarted", { concurrency: false }, () => {
    let workerd, url;
    before(async () => ({ url } = workerd = await Workerd.start("fixture")));
    after(() => workerd.kill());

    test("keeps the session, and ends the running call in an error after each committed event", async (t) => {
      const client = await connect(t, url, LATEST, PERSISTENT);
      await client.call("swap", { text: "kept" });
      const [{ session }, seen] = [await info(client), []];
      const onprogress = ({ progress }) => seen.push(progress);
      const ended = assert.rejects(client.call("count", { n: 1e6, interval_ms: 1 }, { onprogress, timeout: 200_000 }), /restarted/);
      await until(() => seen.length >= 20);
      await workerd.restart();
      await ended;
      assert.deepEqual(seen, oneTo(seen.length));
      assert.equal(await client.call("swap", {}), "kept");
      assert.equal((await info(client)).session, session);
      await count(client, { n: 5 });
    });

    test("replays a result that is larger than a row", async () => {
      const [session, text] = [await open(url), "x".repeat(2_500_000)];
      const first = await (await post(url, session, toolCall("echo", { text }))).text();
      await workerd.restart();
      const headers = { ...session, accept: "text/event-stream", "last-event-id": /id: ?(.*)/.exec(first)[1] };
      assert.ok((await textOf(await fetch(url, { headers }))) === text);
    });

    test("resumes HTTP+SSE from its cursor alone", async (t) => {
      const read = await listen(t, url);
      const [, cursor] = await read(/id: ?(.*)\n/);
      await post(`${url}?sessionId=${cursor.split(".")[0]}`, {}, toolCall("echo", { text: "replayed" }));
      await read(/replayed/);
      await workerd.restart();
      await (await listen(t, url, { "last-event-id": cursor }))(/replayed/);
    });

    test("takes the next round of a stateless call", async () => {
      const headers = { "mcp-protocol-version": "2026-07-28", "mcp-method": "tools/call", "mcp-name": "confirm" };
      const call = toolCall("confirm", {}, {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": { elicitation: {} },
      });
      const { requestState } = (await (await post(url, headers, call)).json()).result;
      await workerd.restart();
      Object.assign(call.params, { requestState, inputResponses: { sure: { action: "accept" } } });
      assert.equal(await textOf(await post(url, headers, call)), '["asked",{"action":"accept"}]');
    });
  });

  // workerd hibernates an object after ten quiet seconds. Its handler is then made anew, and counts from one.
  describe("an idle object", { concurrency: true }, () => {
    let workerd, url;
    before(async () => ({ url } = workerd = await Workerd.start("fixture", { BY_PRINCIPAL: 1 })));
    after(() => workerd.kill());
    const hibernation = async (ask) => (await ask(), until(async () => (await ask()).awake_for === 1, 12_000));
    const rawInfo = async (session) => JSON.parse(await textOf(await post(url, session, toolCall("info"))));

    test("hibernates under a WebSocket, whose session carries on and ends with it", async (t) => {
      const client = await connect(t, url, "ws");
      await client.call("swap", { text: "kept" });
      const earlier = await info(client);
      await hibernation(() => info(client));
      assert.deepEqual(await info(client), { ...earlier, awake_for: 2 });
      assert.equal(await client.call("swap", { text: "until it closes" }), "kept");
      assert.ok(workerd.stores("until it closes"));
      await client.close();
      await until(() => !workerd.stores("until it closes"));
    });

    test("holds a principal's sessions, and tells a sleeping one of an announcement when it wakes", async (t) => {
      const [first, second] = [await open(url, by("alice")), await open(url, by("alice"))];
      await hibernation(() => rawInfo(first));
      await textOf(await post(url, first, toolCall("announce")));
      await (await listen(t, url, second))(/tools\/list_changed/);
    });

    test("stays awake for a person's answer, with no connection open", async (t) => {
      const [session, control] = [await open(url, by("carol"), { capabilities: { elicitation: {} } }), await open(url, by("dave"))];
      const asking = (await post(url, session, toolCall("confirm"))).body.pipeThrough(new TextDecoderStream());
      let text = "";
      for await (const chunk of asking) if (/Sure\?.*\n\n/.test((text += chunk))) break;
      await hibernation(() => rawInfo(control));
      const { id } = JSON.parse(/\{.*Sure.*/.exec(text)[0]);
      await post(url, session, { id, result: { action: "accept" } });
      await (await listen(t, url, { ...session, "last-event-id": /id: ?(.*)/.exec(text)[1] }))(/asked.*accept/);
    });

    test("joins a POST that names no session to its principal's", async (t) => {
      const read = await listen(t, url, by("bob"));
      assert.equal((await post(url, by("bob"), toolCall("echo", { text: "joined" }))).status, 202);
      await read(/joined/);
    });
  });

  test("a quiet WebSocket gets heartbeats that its revision allows, also from an object that hibernates", async (t) => {
    const { url } = await start(t, { HEARTBEAT_MS: 12_000 });
    const heartbeats = async (first) => {
      const [socket, heard] = [new WebSocket(url.replace("http", "ws")), []];
      t.after(() => socket.close());
      const send = (message) => socket.send(JSON.stringify({ jsonrpc: "2.0", ...message }));
      socket.onopen = () => send({ id: 1, ...first });
      socket.onmessage = ({ data }) => {
        const { id, method, error } = JSON.parse(data);
        if (method === "ping") send({ id, result: {} });
        if (method || error) heard.push(method ?? error);
      };
      await until(() => heard.length >= 2);
      return heard.slice(0, 2);
    };
    const params = { protocolVersion: LATEST, capabilities: {}, clientInfo: { name: "raw", version: "1" } };
    const heard = await Promise.all([heartbeats({ method: "initialize", params }), heartbeats(toolCall("echo", {}, STATELESS))]);
    assert.deepEqual(heard, [["ping", "ping"], ["notifications/heartbeat", "notifications/heartbeat"]]);
  });

  test("a hook that never returns gets its client a refusal", { timeout: 120_000 }, async (t) => {
    const { url } = await start(t, { HOOK_TIMEOUT_MS: 50 });
    const refused = await post(url, { authorization: "Bearer endless" }, toolCall("echo"));
    assert.equal(refused.status, 503);
    assert.match(await refused.text(), /hook_timeout/);
  });

  test("small calls add nothing to the journal, and a burst of events shares its writes", async (t) => {
    const workerd = await start(t);
    const session = await open(workerd.url);
    // On a loaded machine a small call can take long enough to become a stream, whose start and end are stored.
    let streams = 0;
    for (let quick = 0; quick < 30; ) {
      const response = await post(workerd.url, session, toolCall("echo", { text: `${quick}` }));
      await textOf(response);
      if (response.headers.get("content-type").startsWith("application/json")) quick++;
      else assert.ok(++streams < 100, "small calls are answered with streams");
    }
    await textOf(await post(workerd.url, session, toolCall("count", { n: 50 }, { progressToken: 1 })));
    const rows = [];
    await workerd.restart((database) => rows.push(...database.prepare("SELECT rowid FROM journal").all()));
    assert.ok(rows.length > 0 && rows.at(-1).rowid <= 4 + 3 * streams, JSON.stringify({ rows, streams }));
  });

  test("a session hears that the lists may have changed after a missed announcement or a new version, and not otherwise", async (t) => {
    const workerd = await start(t, { BY_PRINCIPAL: 1 });
    const [first, second] = [await open(workerd.url, by("alice")), await open(workerd.url, by("alice"))];
    let cursor;
    const changesAfterDeploy = async (VERSION) => {
      await workerd.deploy({ BY_PRINCIPAL: 1, VERSION });
      await textOf(await post(workerd.url, second, toolCall("notify", { n: 1 })));
      const read = await listen(t, workerd.url, { ...second, ...(cursor && { "last-event-id": cursor }) });
      const [heard] = await read(/^[^]*notifications\/message.*\n[^]*?\n/);
      cursor = [...heard.matchAll(/^id: ?(.*)/gm)].at(-1)[1];
      return heard.split("tools/list_changed").length - 1;
    };
    assert.deepEqual([await changesAfterDeploy(1), await changesAfterDeploy(2), await changesAfterDeploy(2)], [0, 1, 0]);
    await workerd.restart();
    await textOf(await post(workerd.url, first, toolCall("announce")));
    assert.deepEqual([await changesAfterDeploy(2), await changesAfterDeploy(2)], [1, 0]);
  });

  test("an object that the first release wrote opens whole", async (t) => {
    // Alice's session has the value "kept", and had counted to 3 when its runtime was killed.
    const golden = readFileSync(new URL("golden/layout-1.json", import.meta.url));
    const { object, sql, session, cursor } = JSON.parse(golden);
    const workerd = await start(t);
    workerd.load(object, [...sql, `UPDATE sessions SET expires = ${Date.now() + 3_600_000}`].join(";"));
    const headers = { ...by("alice"), "mcp-session-id": session };
    const read = await listen(t, workerd.url, { ...headers, "last-event-id": cursor });
    const [replay] = await read(/^[^]*counted 3/);
    assert.deepEqual([...replay.matchAll(/"progress":(\d+)/g)].map(([, step]) => Number(step)), oneTo(3));
    assert.equal(await textOf(await post(workerd.url, headers, toolCall("swap"))), "kept");
    assert.equal((await post(workerd.url, { ...headers, ...by("bob") }, toolCall("echo"))).status, 404);
  });

  test("a damaged session is deleted and a newer one is kept, and neither touches its neighbour", async (t) => {
    const workerd = await start(t, { BY_PRINCIPAL: 1 });
    const sessions = await Promise.all(oneTo(3).map((k) => open(workerd.url, by("alice"), { name: `client ${k}` })));
    await workerd.restart((database) => {
      const overwrite = database.prepare("UPDATE journal SET bytes = ? WHERE instr(bytes, ?)");
      for (const [k, format] of [1, 200].entries()) overwrite.run(Uint8Array.of(format), Buffer.from(`client ${k + 1}`));
    });
    for (const _ of oneTo(2)) {
      const responses = await Promise.all(sessions.map((session) => post(workerd.url, session, toolCall("echo"))));
      assert.deepEqual(responses.map(({ status }) => status), [404, 503, 200]);
      assert.match(await responses[1].text(), /format 200/);
    }
  });

  test("the alarm frees a session whose listener has left, while its object sleeps", async (t) => {
    const workerd = await start(t, { IDLE_TIMEOUT_MS: 15_000 });
    const session = await open(workerd.url, {}, { name: "abandoned" });
    await (await fetch(workerd.url, { headers: { ...session, accept: "text/event-stream" } })).body.cancel();
    assert.ok(workerd.stores("abandoned"));
    await until(() => !workerd.stores("abandoned"), 500);
    assert.equal((await post(workerd.url, session, toolCall("info"))).status, 404);
  });

  test("connections close early, and the client polls for the rest", async (t) => {
    const { url } = await start(t, { MAX_CONNECTION_AGE_MS: 200 });
    let polls = 0;
    const counting = (url, init) => {
      polls += /\.c\d/.test(new Headers(init.headers).get("last-event-id"));
      return fetch(url, init);
    };
    await count(await connect(t, url, LATEST, { fetch: counting }), { n: 30, interval_ms: 50 });
    assert.ok(polls > 0);
  });

  test("OAuth admits only the issuer's tokens, through a rotation of its key", async (t) => {
    const issuer = await startIssuer(t);
    const { url } = await start(t, { ISSUER: issuer.url });
    const bearing = (claims) => ({ authorization: `Bearer ${issuer.token({ aud: RESOURCE, ...claims })}` });
    const status = async (headers) => (await post(url, headers, toolCall("echo"))).status;

    const challenge = (await post(url, {}, toolCall("echo"))).headers.get("www-authenticate");
    const { pathname } = new URL(/resource_metadata="(.*?)"/.exec(challenge)[1]);
    assert.deepEqual((await (await fetch(new URL(pathname, url))).json()).authorization_servers, [issuer.url]);

    assert.deepEqual(await Promise.all(oneTo(4).map(() => status(bearing()))), [200, 200, 200, 200]);
    assert.equal(issuer.keyFetches, 1);
    for (const claims of [{ exp: 1 }, { aud: "https://other.test" }, { iss: "https://other.test" }]) {
      assert.equal(await status(bearing(claims)), 401);
    }
    assert.deepEqual([await status({ authorization: "Bearer opaque" }), await status(by("alice"))], [200, 401]);
    issuer.rotate();
    const session = await open(url, bearing({ scope: "read" }));
    const seen = JSON.parse(await textOf(await post(url, session, toolCall("info"))));
    assert.deepEqual([seen.principal, seen.scopes], ["alice", ["read"]]);
  });

  test("a check refuses one call, and a stream ends with its token", async (t) => {
    const issuer = await startIssuer(t);
    const { url } = await start(t, { ISSUER: issuer.url, MAX_CONNECTION_AGE_MS: 3_600_000 });
    const bearing = (claims) => ({ authorization: `Bearer ${issuer.token({ aud: RESOURCE, ...claims })}` });
    const session = await open(url, bearing());
    const refused = await post(url, session, toolCall("swap"));
    assert.equal(refused.status, 403);
    assert.match(refused.headers.get("www-authenticate"), /scope="write", error="insufficient_scope"/);
    assert.equal((await post(url, { ...session, ...bearing({ scope: "write" }) }, toolCall("swap"))).status, 200);
    const limited = await post(url, session, toolCall("limited"));
    assert.deepEqual([limited.status, limited.headers.get("retry-after")], [429, "7"]);

    const socket = new WebSocket(url.replace("http", "ws"), { headers: bearing() });
    t.after(() => socket.close());
    await once(socket, "open");
    socket.send(JSON.stringify({ jsonrpc: "2.0", id: 1, ...toolCall("swap", {}, STATELESS) }));
    assert.match((await once(socket, "message"))[0].data, /needs the scope write/);

    const exp = Date.now() / 1000 + 10;
    const stream = await fetch(url, { headers: { ...session, ...bearing({ exp }), accept: "text/event-stream" } });
    await stream.text();
    assert.ok(stream.ok && Date.now() / 1000 > exp - 1);
  });

  test("the example keeps its notes through a restart", async (t) => {
    const workerd = await start(t, {}, "mcp_worker");
    const client = await connect(t, workerd.url, LATEST, PERSISTENT);
    await client.call("note", { text: "one" });
    await workerd.restart();
    assert.equal(await client.call("countdown", { seconds: 1 }), "lift-off");
    assert.equal(await client.call("note", { text: "two" }), "one\ntwo\n");
  });
});
