"""Files the record through requests and through httpx, and prints what each says of a refusal."""

import os
import re

import httpx
import requests

record = requests.get("http://cloister/vault/record").content
for client, body in (requests, {"data": record}), (httpx, {"content": record}):
    filed = client.post(os.environ["INSURER"], headers={"Authorization": f"Bearer {os.environ['KEY']}"}, **body)
    print(filed.status_code, filed.text)
    try:
        client.post(os.environ["ANALYTICS"], **body).raise_for_status()
    except (requests.HTTPError, httpx.HTTPStatusError) as error:
        print(error.response.json()["denied"]["reason"], *re.findall(r"Denied \(.*?\)", str(error)), sep="|")
    print(client.get(os.environ["STRANGER"]).json()["denied"]["reason"])
