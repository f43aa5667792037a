// `tls.js URL KEY CERTIFICATE`: serves TLS in front of the plain server at URL.

import { readFileSync } from "node:fs";
import net from "node:net";
import { pipeline } from "node:stream";
import tls from "node:tls";

const [url, key, certificate] = process.argv.slice(2);
const { hostname, port, pathname } = new URL(url);

const listener = tls.createServer({ key: readFileSync(key), cert: readFileSync(certificate) }, (client) =>
  pipeline(client, net.connect(port, hostname), client, () => {}),
);
listener.listen(0, "127.0.0.1", () =>
  console.log(`listening on https://127.0.0.1:${listener.address().port}${pathname}`),
);
