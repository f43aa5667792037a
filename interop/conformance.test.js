// The official conformance suite against the server at MCP_URL. Its own exit code passes warnings and unscored
// scenarios, so this reads each scenario's checks.
import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { mkdtempSync, readFileSync, readdirSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";

// The suite skips its tenth, `tasks-status-notifications`, for every server.
const TASKS = [
  "lifecycle",
  "capability-negotiation",
  "wire-fields",
  "request-state-removal",
  "mrtr-input",
  "request-headers",
  "dispatch-and-envelope",
  "required-task-error",
  "mrtr-composition",
].map((name) => `tasks-${name}`);

// This needs a tool to close its own HTTP connection. Behind `mcp-session serve` the relay has the connection.
const NOT_THROUGH_A_RELAY = process.env.THROUGH_A_RELAY ? ["server-sse-polling"] : [];
const applicable = (names) => names.filter((name) => !NOT_THROUGH_A_RELAY.includes(name));

const REVISIONS = {
  "2025-11-25": { scored: 30, unscored: applicable(["server-session-lifecycle", "server-sse-polling", "json-schema-2020-12"]) },
  "2026-07-28": {
    scored: 37,
    unscored: applicable(["http-header-validation", "http-custom-header-server-validation", "json-schema-2020-12", ...TASKS]),
  },
};

function scoredScenarios(revision) {
  const file = new URL(`node_modules/@modelcontextprotocol/conformance/requirements/${revision}.yaml`, import.meta.url);
  const [, list] = /^server:\n((?: {2}- .*\n)+)/m.exec(readFileSync(file, "utf8"));
  return list.match(/(?<=- ).*/g);
}

function checksOf(results, scenario) {
  const folder = readdirSync(results).find((name) => new RegExp(`^server-${scenario}-\\d{4}-`).test(name));
  return folder ? JSON.parse(readFileSync(join(results, folder, "checks.json"))) : [];
}

for (const [revision, { scored, unscored }] of Object.entries(REVISIONS)) {
  test(`${revision}: ${scored} scored and ${unscored.length} unscored scenarios pass with no warning`, (t) => {
    const results = mkdtempSync(join(tmpdir(), "conformance-"));
    t.after(() => rmSync(results, { recursive: true }));
    const run = spawnSync("conformance", ["server", "--url", process.env.MCP_URL, "--requirements", revision, "-o", results]);

    const scenarios = [...scoredScenarios(revision), ...unscored];
    assert.equal(scenarios.length, scored + unscored.length);
    const faults = [];
    for (const scenario of scenarios) {
      const checks = checksOf(results, scenario);
      if (!checks.some(({ status }) => status === "SUCCESS")) faults.push(`${scenario}: no check passed`);
      for (const { status, id, errorMessage, description } of checks) {
        const line = `${scenario}: ${status} ${id}: ${errorMessage ?? description}`;
        if (status === "SKIPPED") t.diagnostic(line);
        else if (status !== "SUCCESS" && status !== "INFO") faults.push(line);
      }
    }
    if (faults.length) assert.fail(faults.join("\n"));
    assert.equal(run.status, 0, String(run.stderr));
  });
}
