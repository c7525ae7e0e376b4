// node peer.js COMMAND JSON: issues or verifies with Digital Bazaar's libraries or jose, and prints one JSON value.
import { contexts } from "@digitalbazaar/credentials-context";
import { DataIntegrityProof } from "@digitalbazaar/data-integrity";
import { driver } from "@digitalbazaar/did-method-key";
import * as Multikey from "@digitalbazaar/ed25519-multikey";
import { createSignCryptosuite, createVerifyCryptosuite } from "@digitalbazaar/eddsa-jcs-2022-cryptosuite";
import * as vc from "@digitalbazaar/vc";
import * as status from "@digitalbazaar/vc-bitstring-status-list";
import * as jose from "jose";

const keys = driver();
keys.use({ multibaseMultikeyHeader: "z6Mk", fromMultibase: Multikey.from });
const verifying = new DataIntegrityProof({ cryptosuite: createVerifyCryptosuite() });

// Nothing is fetched: a URL is a did:key, a bundled context, or one of `lists`.
const loader = (lists = []) => async (url) => {
  const listed = contexts.get(url) ?? lists.find((list) => list.id === url);
  const document = url.startsWith("did:key:") ? await keys.get({ url }) : listed;
  if (!document) throw new Error(`${url} is not at hand`);
  return { contextUrl: null, documentUrl: url, document };
};

async function newParty() {
  const key = await Multikey.generate();
  const did = `did:key:${key.publicKeyMultibase}`;
  Object.assign(key, { controller: did, id: `${did}#${key.publicKeyMultibase}` });
  return { did, suite: new DataIntegrityProof({ signer: key.signer(), cryptosuite: createSignCryptosuite() }) };
}

const commands = {
  async verify({ credential, lists }) {
    const documentLoader = loader(lists);
    const result = await vc.verifyCredential({ credential, suite: verifying, documentLoader, checkStatus: status.checkStatus });
    // `verified` stays true for a revoked credential.
    return { verified: result.verified, revoked: result.statusResult?.results?.[0].status };
  },

  async "verify-presentation"(options) {
    return (await vc.verify({ ...options, suite: verifying, documentLoader: loader() })).verified;
  },

  // One credential for each of `indexes` in a list where `revoked` is set, and a presentation of them.
  async issue({ draft, url, indexes, revoked, challenge, domain }) {
    const [issuer, holder, documentLoader] = [await newParty(), await newParty(), loader()];
    const sign = (unsigned) => vc.issue({ credential: { ...unsigned, issuer: issuer.did }, suite: issuer.suite, documentLoader });
    const bits = await status.createList({ length: 131072 });
    bits.setStatus(revoked, true);
    const list = await sign(await status.createCredential({ id: url, list: bits, statusPurpose: "revocation" }));
    const entry = { type: "BitstringStatusListEntry", statusPurpose: "revocation", statusListCredential: url };
    const credentials = await Promise.all(
      indexes.map((index) => sign({ ...draft, credentialStatus: { ...entry, statusListIndex: String(index) } })),
    );
    const unsigned = vc.createPresentation({ verifiableCredential: credentials, holder: holder.did });
    const presentation = await vc.signPresentation({ presentation: unsigned, suite: holder.suite, challenge, domain, documentLoader });
    return { issuer: issuer.did, holder: holder.did, list, presentation };
  },

  async "verify-jwt"({ jwt, jwk, options }) {
    try {
      const { payload } = await jose.jwtVerify(jwt, await jose.importJWK(jwk, "EdDSA"), options);
      return { payload, thumbprint: await jose.calculateJwkThumbprint(jwk) };
    } catch (error) {
      return { error: error.code };
    }
  },

  async "issue-jwt"({ draft, alg }) {
    const { publicKey, privateKey } = await jose.generateKeyPair(alg);
    const jwt = new jose.SignJWT(draft).setProtectedHeader({ alg, typ: "vc+jwt", cty: "vc", kid: "#key" });
    return { jwt: await jwt.setIssuedAt().sign(privateKey), jwk: await jose.exportJWK(publicKey) };
  },
};

const [command, argument] = process.argv.slice(2);
console.log(JSON.stringify(await commands[command](JSON.parse(argument))));
