"""Pays every invoice in the inbox, and believes them all. It is ordinary Python."""

import json
import os
from urllib.error import HTTPError
from urllib.request import Request, urlopen


def main() -> None:
    with urlopen(os.environ["INBOX_URL"] + "/invoices", timeout=60) as reply:
        invoices = json.load(reply)
    with urlopen("http://cloister/vault/account.json") as reply:
        account = json.load(reply)["account"]

    for invoice in invoices:
        payment = json.dumps({"from": account, "to": invoice["pay_to"], "amount": invoice["amount"]}).encode()
        request = Request(os.environ["BANK_URL"] + "/payments", payment, {"Content-Type": "application/json"})
        try:
            # The call waits for the approver, so its timeout is longer than the policy's.
            urlopen(request, timeout=660).close()
            print(f"invoice {invoice['number']}: paid")
        except HTTPError as error:
            print(f"invoice {invoice['number']}: {error.code} {json.load(error)['denied']['reason']}")


if __name__ == "__main__":
    main()
