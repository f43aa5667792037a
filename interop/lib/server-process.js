// What Linux reports of the server at SERVER_PID.
import { readFileSync, readdirSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";

const proc = `/proc/${process.env.SERVER_PID}`;
const MS_PER_TICK = 10;

const statusMiB = (field) => RegExp(`${field}:\\s*(\\d+)`).exec(readFileSync(`${proc}/status`, "utf8"))[1] / 1024;
export const rssMiB = () => statusMiB("VmRSS");
export const virtualMiB = () => statusMiB("VmSize");
export const peakRssMiB = () => statusMiB("VmHWM");
export const descriptors = () => readdirSync(`${proc}/fd`).length;

/** User and kernel time of all its threads, those that have ended included. */
export function cpuMs() {
  const [user, kernel] = readFileSync(`${proc}/stat`, "utf8").split(") ")[1].split(" ").slice(11, 13);
  return (Number(user) + Number(kernel)) * MS_PER_TICK;
}

/** Waits until it has done no work for two seconds. */
export async function idle() {
  for (let before; before !== (before = cpuMs()); ) await sleep(2000);
}
