// A TCP proxy that breaks event streams at a chosen byte.
import { createHash } from "node:crypto";
import { EventEmitter, once } from "node:events";
import net from "node:net";
import { setImmediate, setTimeout as sleep } from "node:timers/promises";

const HALF_OPEN_MS = 20_000;

export const CUTS = {
  close(client, server) {
    client.end();
    server.end();
  },
  reset(client, server) {
    client.resetAndDestroy();
    server.resetAndDestroy();
  },
  // The client sees the end. The server does not, and writes on into the void.
  "half-open"(client, server) {
    client.end();
    setTimeout(() => server.destroy(), HALF_OPEN_MS).unref();
  },
};

/** A plan that cuts every stream in some way, less than `within` bytes after its first event. */
export function seeded(seed, within) {
  const ways = Object.keys(CUTS);
  return (stream) => {
    const random = createHash("sha256").update(`${seed} ${stream}`).digest();
    return { how: ways[random.readUInt32LE(0) % ways.length], after: random.readUInt32LE(4) % within };
  };
}

/**
 * `plan(k, cuts)` gives the fate of the k-th event stream: nothing, or `{ how, after, lose }` to deliver `after` bytes
 * past its first event, swallow `lose` more, and cut. Emits "status" for each response, and "stream" with k after each
 * first event.
 */
export class CuttingProxy extends EventEmitter {
  /** How many cuts of each kind were made. */
  cuts = {};
  #streams = 0;
  #sockets = new Set();
  #listener;

  static async start(target, plan) {
    const proxy = new CuttingProxy();
    const url = new URL(target);
    const { hostname: host, port } = url;
    proxy.#listener = net.createServer({ noDelay: true }, (client) => {
      const server = net.connect({ host, port, noDelay: true });
      proxy.#track(client);
      proxy.#track(server);
      proxy.#relay(client, server, plan).catch(() => client.destroy());
    });
    await once(proxy.#listener.listen(0, "127.0.0.1"), "listening");
    url.port = proxy.#listener.address().port;
    proxy.url = url.href;
    return proxy;
  }

  close() {
    this.#listener.close();
    for (const socket of this.#sockets) socket.destroy();
  }

  #track(socket) {
    this.#sockets.add(socket);
    socket.on("close", () => this.#sockets.delete(socket));
    socket.on("error", () => {}); // Broken connections are the point; "close" follows.
  }

  async #relay(client, server, plan) {
    let opening; // The current response up to its first event, then null.
    let cut;
    let done = false;
    client.on("data", (request) => {
      [opening, cut] = ["", undefined];
      server.write(request);
    });
    client.on("close", () => done || server.destroy());
    const deliver = (bytes) => new Promise((resolve) => client.write(bytes, resolve));

    for await (let bytes of server) {
      if (done) continue;
      if (opening !== null) {
        const before = opening.length;
        opening += bytes.toString("latin1");
        if (before === 0) this.emit("status", Number(opening.split(" ", 2)[1]));
        const first = /^.*?content-type: text\/event-stream.*?\n(id|data):.*?\n\n/is.exec(opening);
        if (first) {
          opening = null;
          const stream = this.#streams++;
          cut = plan(stream, this.cuts);
          await deliver(bytes.subarray(0, first[0].length - before));
          bytes = bytes.subarray(first[0].length - before);
          await letClientRead();
          this.emit("stream", stream);
        }
      }
      if (!cut) {
        await deliver(bytes);
        continue;
      }
      const wanted = bytes.subarray(0, Math.max(cut.after, 0));
      const { how, lose = 0 } = cut;
      // Cut only once a byte is withheld, or the client could take the connection as fit for its next request.
      done = (cut.after -= bytes.length) < -lose;
      await deliver(wanted);
      if (done) {
        this.cuts[how] = (this.cuts[how] ?? 0) + 1;
        CUTS[how](client, server);
      }
    }
    client.end();
  }
}

// A cut destroys what the client has not yet read, and with no event at all it has nothing to resume from. The client
// shares this event loop, so however loaded the machine is, it has had its turn when this returns.
async function letClientRead() {
  await sleep(10);
  await setImmediate();
}
