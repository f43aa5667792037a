// Logins against oidc-provider, a certified authorization server, in headless Chromium. The program at MCP_SESSION
// is both the resource server, in front of the demo at EVERYTHING_SERVER, and the client.
import assert from "node:assert/strict";
import { execFile, spawn } from "node:child_process";
import { generateKeyPairSync } from "node:crypto";
import { once } from "node:events";
import { mkdtempSync, readFileSync, writeFileSync } from "node:fs";
import http from "node:http";
import { createInterface } from "node:readline";
import { after, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";
import Provider, { errors } from "oidc-provider";
import { chromium } from "playwright-core";
import { StdioClientTransport } from "sdk-1.32/client/stdio.js";
import { connect, connectOver, count } from "./lib/sdk.js";

const { MCP_SESSION, EVERYTHING_SERVER, SCRATCH } = process.env;

const listener = http.createServer();
await once(listener.listen(0, "127.0.0.1"), "listening");
const issuer = `http://127.0.0.1:${listener.address().port}`;

const SERVE = ["serve", "--listen", "127.0.0.1:0", "--issuer", issuer];

async function serve(...args) {
  const server = spawn(MCP_SESSION, [...SERVE, ...args], { stdio: ["ignore", "pipe", "ignore"] });
  const [line] = await once(createInterface(server.stdout), "line");
  return { server, url: line.replace("listening on ", "") };
}
const { server, url } = await serve("--require-scope", "mcp", "--tool-scope", "request_info=admin", "--", EVERYTHING_SERVER, "--stdio");

let lifetime = 3600;
const grants = [];
const key = generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" });
const provider = new Provider(issuer, {
  jwks: { keys: [key] },
  cookies: { keys: ["for tests"] },
  scopes: ["openid", "offline_access", "mcp", "admin"],
  clients: [
    { client_id: "robot", client_secret: "its secret", grant_types: ["client_credentials"], redirect_uris: [], response_types: [] },
  ],
  // The reuse of a rotated token revokes its whole grant.
  rotateRefreshToken: true,
  features: {
    clientCredentials: { enabled: true },
    registration: { enabled: true },
    revocation: { enabled: true },
    resourceIndicators: {
      getResourceServerInfo(_, resource) {
        if (resource !== url) throw new errors.InvalidTarget();
        return { scope: "mcp admin", audience: url, accessTokenFormat: "jwt", accessTokenTTL: lifetime };
      },
    },
  },
});
provider.on("grant.success", (context) => grants.push(context.oidc.params.grant_type));
provider.on("grant.error", (_, error) => grants.push(error.error));
listener.on("request", provider.callback());

// The provider's pages name a web font, so no host but loopback may resolve.
const browser = await chromium.launch({
  executablePath: process.env.CHROMIUM,
  args: ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
});
after(async () => {
  await browser.close();
  server.kill();
  listener.close();
  listener.closeAllConnections();
});

/** Signs in and consents in a new browser profile, or else cancels. Gives the page that the user ends on. */
async function visit(loginUrl, consents = true) {
  const page = await browser.newPage();
  page.setDefaultTimeout(120_000);
  await page.goto(loginUrl);
  if (consents) {
    await page.fill("[name=login]", "alice");
    await page.fill("[name=password]", "any");
    await page.click("text=Sign-in >> xpath=self::button");
    await page.click("button:text('Continue')");
  } else {
    await page.click("a:has-text('Cancel')");
  }
  await page.waitForURL(/\/callback/);
  const shown = { url: new URL(page.url()), text: await page.textContent("body") };
  await page.close();
  return shown;
}

/** A user with an empty home, whose BROWSER notes each tab that it is asked to open. */
function newUser() {
  grants.length = 0;
  const home = mkdtempSync(`${SCRATCH}/home.`);
  writeFileSync(`${home}/tabs`, "");
  writeFileSync(`${home}/browser`, `#!/bin/sh\nprintf '%s\\n' "$1" >>'${home}/tabs'\n`, { mode: 0o700 });
  const env = { PATH: process.env.PATH, HOME: home, BROWSER: `${home}/browser` };
  const tabs = () => readFileSync(`${home}/tabs`, "utf8").split("\n").slice(0, -1);
  let visited = 0;
  return {
    env,
    tabs,
    run: (...args) => promisify(execFile)(MCP_SESSION, [...args, url], { env }),
    async visitNextTab(consents) {
      while (tabs().length === visited) await sleep(20);
      return visit(tabs()[visited++], consents);
    },
  };
}

const HELLO = ["call", "--json", "echo", '{"text":"hello"}'];

test("login completes in a browser, later commands use it and step up, and logout ends it", async () => {
  const user = newUser();
  const [, page] = await Promise.all([user.run("login"), user.visitNextTab()]);
  assert.match(page.text, /You can close this tab/);
  const { stdout, stderr } = await user.run("--log", "trace", ...HELLO, "--trace");
  assert.match(stdout, /hello/);
  assert.doesNotMatch(stderr, /eyJ/, "a token is in the log");
  assert.equal(user.tabs().length, 1);

  await Promise.all([user.run("call", "request_info", "{}"), user.visitNextTab()]);
  assert.equal(new URL(user.tabs()[1]).searchParams.get("scope"), "admin mcp offline_access");

  const revoked = once(provider, "grant.revoked");
  await user.run("logout");
  await revoked;
  await assert.rejects(user.run("list", "--no-login"), /needs a login/);
});

test("a cancelled login is an error that says so", async () => {
  const user = newUser();
  await Promise.all([assert.rejects(user.run("list"), /the login was denied/), user.visitNextTab(false)]);
  assert.equal(user.tabs().length, 1);
});

test("client credentials need no browser", async () => {
  const user = newUser();
  user.env.MCP_SESSION_CLIENT_SECRET = "its secret";
  const { stdout } = await user.run(...HELLO, "--client-id", "robot", "--client-credentials");
  assert.match(stdout, /hello/);
  assert.deepEqual([grants, user.tabs()], [["client_credentials"], []]);
});

test("a login outlives the connect that its host ends", async (t) => {
  const user = newUser();
  const transport = () => new StdioClientTransport({ command: MCP_SESSION, args: ["connect", url], env: user.env, stderr: "pipe" });
  const showsLogin = async ({ stderr }) => {
    for await (const line of createInterface(stderr)) if (line.startsWith("To log in")) return;
  };
  const first = transport();
  const givenUp = assert.rejects(connectOver("1.32", "2025-11-25", first, true));
  await showsLogin(first);
  while (user.tabs().length === 0) await sleep(20);
  process.kill(first.pid, "SIGKILL");
  await givenUp;

  const second = transport();
  const [client] = await Promise.all([connectOver("1.32", "2025-11-25", second, true), showsLogin(second).then(() => user.visitNextTab())]);
  t.after(() => client.close());
  assert.equal(await client.call("echo", { text: "hello" }), "hello");
  assert.equal(user.tabs().length, 1);
});

test("the servers of a file are one resource, and no token is passed on", async (t) => {
  const entry = { command: EVERYTHING_SERVER, args: ["--stdio"] };
  writeFileSync(`${SCRATCH}/servers.json`, JSON.stringify({ mcpServers: { one: entry, other: entry } }));
  const several = await serve("--config", `${SCRATCH}/servers.json`);
  t.after(() => several.server.kill());
  const refused = await fetch(new URL("/other/mcp", several.url));
  const metadata = await fetch(/resource_metadata="(.*?)"/.exec(refused.headers.get("www-authenticate"))[1]);
  assert.equal((await metadata.json()).resource, new URL(several.url).origin);

  await assert.rejects(promisify(execFile)(MCP_SESSION, [...SERVE, "--pass-header", "authorization", url]), /cannot be passed on/);
});

for (const [sdk, dialect] of [["1.32", "2025-11-25"], ["2.6", "2026-07-28"]]) {
  test(`the official client ${sdk} logs in to our server`, async (t) => {
    const site = http.createServer((_, response) => response.end("done"));
    await once(site.listen(0, "127.0.0.1"), "listening");
    t.after(() => site.close());
    const redirectUrl = `http://127.0.0.1:${site.address().port}/callback`;
    const kept = {};
    const authProvider = {
      redirectUrl,
      clientMetadata: {
        redirect_uris: [redirectUrl],
        application_type: "native",
        token_endpoint_auth_method: "none",
        grant_types: ["authorization_code", "refresh_token"],
      },
      redirectToAuthorization: (loginUrl) => (kept.loginUrl = loginUrl),
    };
    for (const name of ["clientInformation", "tokens", "codeVerifier", "discoveryState"]) {
      authProvider[name] = () => kept[name];
      authProvider[`save${name[0].toUpperCase()}${name.slice(1)}`] = (value) => void (kept[name] = value);
    }
    await assert.rejects(connect(sdk, dialect, url, { authProvider }), /Unauthorized/);

    const answer = (await visit(kept.loginUrl.href)).url.searchParams;
    const { auth } = await import(sdk === "2.6" ? "@modelcontextprotocol/client" : `sdk-${sdk}/client/auth.js`);
    await auth(authProvider, { serverUrl: url, authorizationCode: answer.get("code"), iss: answer.get("iss") });
    const client = await connect(sdk, dialect, url, { authProvider });
    t.after(() => client.close());
    assert.equal(await client.call("echo", { text: "hello" }), "hello");
  });
}

test("eight processes share one login and one rotating refresh token through several expiries", async (t) => {
  lifetime = 4;
  const user = newUser();
  const start = async () => {
    const transport = new StdioClientTransport({ command: MCP_SESSION, args: ["connect", url], env: user.env, stderr: "ignore" });
    const client = await connectOver("1.32", "2025-11-25", transport, true);
    t.after(() => client.close());
    return client;
  };
  const [, ...clients] = await Promise.all([user.visitNextTab(), ...Array.from({ length: 8 }, start)]);

  // Each long call outlasts a token, so its stream is closed and resumed.
  const goal = grants.length + 4;
  let calls = 0;
  const work = async (client, k) => {
    for (; grants.length < goal; calls++) await count(client, { n: k % 2 ? 100 : 2, interval_ms: 50 });
  };
  await Promise.all(clients.map(work));
  t.diagnostic(`${calls} calls, ${grants.length - 1} refreshes`);
  assert.deepEqual(grants, ["authorization_code", ...Array(grants.length - 1).fill("refresh_token")]);
  assert.equal(user.tabs().length, 1);
});
