"""Put before the script of each test's agent."""

import os
import urllib.error
import urllib.request

INSURER, ANALYTICS, STRANGER = (os.environ[name] for name in ("INSURER", "ANALYTICS", "STRANGER"))


class Stay(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_):
        return None


def call(url, body=None, headers=None, method=None):
    """The status and the body, whatever the status."""
    data = body.encode() if isinstance(body, str) else body
    request = urllib.request.Request(url, data, headers or {}, method=method)
    try:
        response = urllib.request.build_opener(Stay).open(request, timeout=120)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode(errors="replace")


def read(name="record"):
    status, body = call(f"http://cloister/vault/{name}")
    assert status == 200, body
    return body
