// Runs a Worker from the folder WORKERS in workerd, on loopback and with no way out.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdirSync, mkdtempSync, readFileSync, readdirSync, writeFileSync } from "node:fs";
import { basename, join } from "node:path";
import { createInterface } from "node:readline";
import { DatabaseSync } from "node:sqlite";

// The example's settings and entry module are the ones under test.
const example = (file) => readFileSync(new URL(`../../examples/worker/${file}`, import.meta.url), "utf8");
const wrangler = example("wrangler.toml");
const setting = (name) => RegExp(`^${name} = (.*)$`, "m").exec(wrangler)[1];

function config(name, dir, vars) {
  const scripts = readdirSync(join(process.env.WORKERS, name), { recursive: true }).filter((file) => file.endsWith(".js"));
  const embed = (kind) => (file) => `(name = "build/${file}", ${kind} = embed "${name}/${file}")`;
  const modules = [...scripts.map(embed("esModule")), embed("wasm")("worker_bg.wasm")];
  const bindings = Object.entries({ MCP_STATE_KEY: "5a".repeat(32), ...vars }).map(
    ([name, text]) => `(name = "${name}", text = "${text}")`,
  );
  // The one way out leads to the test's own issuer.
  const outside = vars?.ISSUER ? `external = (address = "${new URL(vars.ISSUER).host}", http = ())` : "network = (allow = [])";
  return `using Workerd = import "/workerd/workerd.capnp";
    const config :Workerd.Config = (
      services = [
        (name = "main", worker = .worker),
        (name = "internet", ${outside}),
        (name = "disk", disk = (path = "${dir}/data", writable = true))],
      sockets = [(name = "http", http = (), service = "main")]);
    const worker :Workerd.Worker = (
      compatibilityDate = ${setting("compatibility_date")},
      modules = [(name = "index.js", esModule = ${JSON.stringify(example("index.js"))}), ${modules}],
      bindings = [(name = ${/bindings\]\]\nname = (.*)/.exec(wrangler)[1]}, durableObjectNamespace = "McpSession"), ${bindings}],
      durableObjectNamespaces = [(className = ${setting("class_name")}, uniqueKey = "sessions", enableSql = true)],
      durableObjectStorage = (localDisk = "disk"));`;
}

export class Workerd {
  #name;
  #dir;
  #process;
  #port = 0;

  static async start(name, vars) {
    const workerd = new Workerd();
    workerd.#dir = mkdtempSync(join(process.env.WORKERS, "run-"));
    mkdirSync(join(workerd.#dir, "data"));
    workerd.#name = name;
    await workerd.deploy(vars);
    return workerd;
  }

  /** Runs it with these variables, on the same port and disk as before. */
  async deploy(vars) {
    await this.kill();
    writeFileSync(`${this.#dir}.capnp`, config(this.#name, this.#dir, vars));
    await this.#run();
  }

  async #run() {
    const args = ["serve", `${this.#dir}.capnp`, `--socket-addr=http=127.0.0.1:${this.#port}`, "--control-fd=3"];
    this.#process = spawn(process.env.WORKERD, args, { cwd: this.#dir, stdio: ["ignore", "inherit", "inherit", "pipe"] });
    for await (const line of createInterface(this.#process.stdio[3])) {
      const { event, port } = JSON.parse(line);
      if (event === "listen") return void (this.#port = port);
    }
    throw Error("workerd did not start");
  }

  get url() {
    return `http://127.0.0.1:${this.#port}/mcp`;
  }

  async kill() {
    if (this.#process?.kill("SIGKILL")) await once(this.#process, "exit");
  }

  /** Kills it, and starts it again on the same port and disk. In between, `visit` gets each object's database. */
  async restart(visit) {
    await this.kill();
    for (const file of visit ? this.#databases() : []) {
      const database = new DatabaseSync(file);
      visit(database);
      database.close();
    }
    await this.#run();
  }

  /** Makes the database of the object with this ID, which must not have run yet. */
  load(object, sql) {
    const folder = join(this.#dir, "data", "sessions");
    mkdirSync(folder, { recursive: true });
    const database = new DatabaseSync(join(folder, `${object}.sqlite`));
    database.exec(sql);
    database.close();
  }

  /** The files of its objects' databases. */
  #files() {
    const data = join(this.#dir, "data");
    const files = readdirSync(data, { recursive: true }).filter((file) => /^[0-9a-f]{64}\./.test(basename(file)));
    return files.map((file) => join(data, file));
  }

  #databases() {
    return this.#files().filter((file) => file.endsWith(".sqlite"));
  }

  get objects() {
    return this.#databases().length;
  }

  stores(text) {
    const holds = (file) => {
      try {
        return readFileSync(file).includes(text);
      } catch (error) {
        if (error.code !== "ENOENT") throw error;
      }
    };
    return this.#files().some(holds);
  }
}
