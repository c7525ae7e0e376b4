"""PEM: the anp package's verifier, over TLS with that certificate and key, on $PORT. It prints its port.

It answers any request with {"did", "body"} or {"error"}, and fetches DID documents under $SSL_CERT_FILE.
"""

import os
import secrets
import socket
import ssl
import sys

from aiohttp import web
from anp.authentication import DidWbaVerifier, DidWbaVerifierConfig, DidWbaVerifierError

secret = secrets.token_hex(32)
verifier = DidWbaVerifier(DidWbaVerifierConfig(jwt_private_key=secret, jwt_public_key=secret, jwt_algorithm="HS256"))


async def answer(request):
    body, url = await request.read(), f"https://{request.host}{request.raw_path}"
    try:
        caller = await verifier.verify_request(request.method, url, dict(request.headers), body)
    except DidWbaVerifierError as refusal:
        return web.json_response({"error": str(refusal)}, status=refusal.status_code, headers=refusal.headers)
    return web.json_response({"did": caller["did"], "body": body.decode()})


app, tls = web.Application(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
app.router.add_route("*", "/{path:.*}", answer)
tls.load_cert_chain(sys.argv[1])
listener = socket.create_server(("127.0.0.1", int(os.environ.get("PORT", 8000))))
print(listener.getsockname()[1], flush=True)
web.run_app(app, sock=listener, ssl_context=tls, print=None)
