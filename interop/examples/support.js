import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

export async function until(holds, describe = () => holds) {
  for (const deadline = Date.now() + 120_000; !(await holds()); await sleep(20)) {
    assert.ok(Date.now() < deadline, `never true: ${describe()}`);
  }
}

/** Starts a program. `expect` waits for a line of its output that matches, and takes it. */
export function start(program, args, env) {
  const child = spawn(program, args, { stdio: ["pipe", "pipe", "inherit"], env: { ...process.env, ...env } });
  const lines = [];
  createInterface(child.stdout).on("line", (line) => lines.push(line));
  child.expect = async (pattern) => {
    const find = () => lines.findIndex((line) => pattern.test(line));
    await until(() => find() >= 0 || child.stdout.readableEnded, () => `${pattern} in ${lines.join("\n")}`);
    assert.ok(find() >= 0, `it ended without ${pattern}: ${lines.join("\n")}`);
    return pattern.exec(lines.splice(find(), 1)[0]);
  };
  return child;
}

/** Starts a server whose first line is `listening on URL`. */
export async function startServer(...args) {
  const server = start(...args);
  [, server.url] = await server.expect(/^listening on (.*)/);
  return server;
}
