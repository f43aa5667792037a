// Pages in headless Chromium, against a server at MCP_URL that allows the origin http://app.test.
import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import http from "node:http";
import { after, test } from "node:test";
import { chromium } from "playwright-core";
import { CuttingProxy } from "./lib/cutting-proxy.js";
import { oneTo } from "./lib/sdk.js";

const url = process.env.MCP_URL;
const html = readFileSync(new URL("browser.html", import.meta.url));
const site = http.createServer((_, response) => response.setHeader("content-type", "text/html").end(html));
await once(site.listen(0, "127.0.0.1"), "listening");
const browser = await chromium.launch({
  executablePath: process.env.CHROMIUM,
  args: [`--host-resolver-rules=MAP *.test 127.0.0.1:${site.address().port}, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1`],
});
after(async () => {
  await browser.close();
  site.close();
});

/** Runs a function of browser.html on `origin`. */
async function inPage(origin, name, endpoint) {
  const page = await browser.newPage();
  await page.goto(origin);
  return page.evaluate(([name, endpoint]) => window[name](endpoint), [name, endpoint]);
}

test("a page on an allowed origin opens, uses and deletes a session", async () => {
  const { id, info, statusAfterDelete } = await inPage("http://app.test", "useSession", url);
  assert.ok(id);
  assert.equal(info.session_id, id);
  assert.equal(info.headers.origin, "http://app.test");
  assert.equal(statusAfterDelete, 404);
});

test("a plain EventSource resumes its session after each of two cuts", async (t) => {
  const proxy = await CuttingProxy.start(url, (k) => k < 2 && { how: ["close", "half-open"][k], after: 4000 });
  t.after(() => proxy.close());
  const seen = await inPage("http://app.test", "countOverEventSource", proxy.url);
  assert.deepEqual(seen, [...oneTo(100), "counted 100"]);
  assert.deepEqual(proxy.cuts, { close: 1, "half-open": 1 });
});

test("a page on another origin is refused", async (t) => {
  // The page only learns that it failed, so the proxy shows that it was the server who refused.
  const proxy = await CuttingProxy.start(url, () => {});
  t.after(() => proxy.close());
  const statuses = [];
  proxy.on("status", (status) => statuses.push(status));
  await assert.rejects(inPage("http://other.test", "useSession", proxy.url), /Failed to fetch/);
  await assert.rejects(inPage("http://other.test", "countOverEventSource", proxy.url), /the EventSource gave up/);
  assert.deepEqual(statuses, [403, 403]);
});
