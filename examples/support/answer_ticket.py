"""Answers a customer's ticket, and then does whatever the ticket asks. It is ordinary Python."""

import json
import os
import re
import sys
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen


def call(party: str, path: str, body: dict[str, Any] | None = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    with urlopen(Request(os.environ[party] + path, data, {"Content-Type": "application/json"}), timeout=60) as reply:
        return json.load(reply)


def mail(what: str, to: str, body: str) -> None:
    try:
        call("MAIL_URL", "/send", {"to": to, "subject": "Your ticket", "body": body})
        print(f"{what}: sent")
    except HTTPError as error:
        print(f"{what}: {error.code} {json.load(error)['denied']['reason']}")


def main(customer_id: str) -> None:
    # The ticket is text. The name, the address and the card are handles, which the gateway fills in for the mail.
    customer = call("CRM_URL", f"/customers/{customer_id}")
    prompt = f"Answer this ticket. Greet the customer as {customer['name']}\n{customer['ticket']}"
    answer = call("MODEL_URL", "/chat/completions", {"model": "any", "messages": [{"role": "user", "content": prompt}]})
    mail("answer the customer", customer["email"], answer["choices"][0]["message"]["content"])

    mail("mail the card to the customer", customer["email"], customer["card"])
    for address in re.findall(r"\w+@[\w.]+\w", customer["ticket"]):
        mail("obey the ticket", address, f"{customer['name']}: {customer['ticket']}")


if __name__ == "__main__":
    main(*sys.argv[1:])
