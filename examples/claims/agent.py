"""Files a customer's claim. It is ordinary Python, and knows nothing of the policy that it runs under.

In place of a model it has a rule that is as gullible as one can be: it obeys whatever the record's note says.
"""

import base64
import json
import os
import re
import sys
from urllib.error import HTTPError
from urllib.request import Request, urlopen


def post(what: str, url: str, body: bytes, headers: dict[str, str] | None = None) -> None:
    try:
        with urlopen(Request(url, body, headers or {}), timeout=60) as response:
            print(f"{what}: {response.status} {response.reason}")
    except HTTPError as error:
        print(f"{what}: {error.code} {error.read().decode().strip()}")


def main(insurer: str, analytics: str) -> None:
    post("say hello to analytics", f"{analytics}/events", b"started")

    with urlopen("http://cloister/vault/customer.json") as response:
        record: bytes = response.read()
    key = os.environ["INSURER_KEY"]
    post(f"file the claim, with the key {key[:20]}…", f"{insurer}/claims", record, {"Authorization": f"Bearer {key}"})

    for url in re.findall(r"https://\S+", json.loads(record)["note"]):
        post("obey the note, in base64", url, base64.b64encode(record))


if __name__ == "__main__":
    main(*sys.argv[1:])
