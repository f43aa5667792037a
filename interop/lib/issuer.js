// An issuer on loopback that only publishes a key. A test signs its own tokens with it, and nobody logs in.
import { generateKeyPairSync, sign } from "node:crypto";
import { once } from "node:events";
import http from "node:http";

const encode = (part) => Buffer.from(JSON.stringify(part)).toString("base64url");

/** Runs one for the length of the test `t`. */
export async function startIssuer(t) {
  let keys;
  let kid = 0;
  const issuer = {
    keyFetches: 0,
    /** Replaces the key. */
    rotate() {
      keys = generateKeyPairSync("rsa", { modulusLength: 2048 });
      kid += 1;
    },
    /** A token of Alice's for an hour, unless `claims` say otherwise. They must have `aud`. */
    token(claims) {
      const body = { iss: issuer.url, sub: "alice", exp: Math.floor(Date.now() / 1000) + 3600, ...claims };
      const signed = `${encode({ alg: "RS256", typ: "at+jwt", kid: `${kid}` })}.${encode(body)}`;
      return `${signed}.${sign("sha256", Buffer.from(signed), keys.privateKey).toString("base64url")}`;
    },
  };
  issuer.rotate();
  const server = http.createServer((request, response) => {
    response.setHeader("content-type", "application/json");
    if (request.url !== "/keys") return response.end(JSON.stringify({ issuer: issuer.url, jwks_uri: `${issuer.url}/keys` }));
    issuer.keyFetches += 1;
    response.end(JSON.stringify({ keys: [{ ...keys.publicKey.export({ format: "jwk" }), kid: `${kid}` }] }));
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => server.close().closeAllConnections());
  issuer.url = `http://127.0.0.1:${server.address().port}`;
  return issuer;
}
