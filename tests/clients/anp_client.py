"""The anp package as a caller. Each command prints JSON.

identity FOLDER HOST PORT   makes a did:wba, keeps it in FOLDER, and gives its document
call FOLDER URL BODY        posts a signed request, then the same again, then another whose body has been changed
tools FILE                  reads an agent description, and gives the methods that it finds there
"""

import json
import sys
from pathlib import Path

import requests
from anp.authentication import DIDWbaAuthHeader, create_did_wba_document


def identity(folder, host, port):
    document, keys = create_did_wba_document(host, int(port), ["agents", "stock"])
    Path(folder, "did.json").write_text(json.dumps(document))
    Path(folder, "key.pem").write_bytes(keys["key-1"][0])
    return document


def call(folder, url, body):
    signer = DIDWbaAuthHeader(f"{folder}/did.json", f"{folder}/key.pem")

    def signed():
        headers = {"Content-Type": "application/json"}
        return headers | signer.get_auth_header(url, force_new=True, method="POST", headers=headers, body=body)

    def post(headers, body):
        reply = requests.post(url, body.encode(), headers=headers, timeout=180)
        return {"status": reply.status_code, "challenge": reply.headers.get("WWW-Authenticate"), "body": reply.text}

    headers = signed()
    return {"first": post(headers, body), "replayed": post(headers, body), "changed": post(signed(), body + " ")}


def tools(file):
    from anp.anp_crawler.anp_parser import ANPDocumentParser

    found = ANPDocumentParser().parse_document(Path(file).read_text(), "application/json", "ad.json")["interfaces"]
    return {it["method_name"]: it["servers"][0]["url"] for it in found if "method_name" in it}


print(json.dumps({"identity": identity, "call": call, "tools": tools}[sys.argv[1]](*sys.argv[2:])))
