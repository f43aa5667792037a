// Watches the processes that a test has started.
import { execFileSync } from "node:child_process";
import { setTimeout as sleep } from "node:timers/promises";

/** The ID, parent and command line of each running process. */
export function processes() {
  const table = execFileSync("ps", ["-eww", "-o", "pid=,ppid=,args="], { encoding: "utf8" });
  return [...table.matchAll(/^ *(\d+) +(\d+) (.*)$/gm)].map(([, pid, parent, line]) => ({ pid: +pid, parent: +parent, line }));
}

/** Runs `check` until it stops throwing, for a minute at most. */
export async function until(check) {
  const deadline = Date.now() + 60_000;
  for (;;) {
    try {
      return check();
    } catch (error) {
      if (Date.now() > deadline) throw error;
    }
    await sleep(200);
  }
}
