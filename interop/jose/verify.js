// node verify.js JWKS_URL JWT: verifies an attestation result as a relying party would, and prints its claims.
import { calculateJwkThumbprint, createRemoteJWKSet, exportJWK, jwtVerify } from "jose";

const [url, jwt] = process.argv.slice(2);
try {
  const { payload, protectedHeader, key } = await jwtVerify(jwt, createRemoteJWKSet(new URL(url)), {
    algorithms: ["EdDSA"],
    requiredClaims: ["iat", "exp"],
  });
  const thumbprint = await calculateJwkThumbprint(await exportJWK(key));
  console.log(JSON.stringify({ payload, kid: protectedHeader.kid, thumbprint }));
} catch (error) {
  console.log(JSON.stringify({ error: error.code ?? error.message }));
}
