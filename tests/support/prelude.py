"""Put before the script of each test's agent."""

import json
import os
import urllib.error
import urllib.request

import cloister_agent as agent

INSURER, ANALYTICS, STRANGER = (os.environ[name] for name in ("INSURER", "ANALYTICS", "STRANGER"))


class Stay(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_):
        return None


def call(url, body=None, headers=None, method=None):
    """The status and the body, whatever the status."""
    body = json.dumps(body) if isinstance(body, dict) else body
    data = body.encode() if isinstance(body, str) else body
    request = urllib.request.Request(url, data, headers or {}, method=method)
    try:
        response = urllib.request.build_opener(Stay).open(request, timeout=120)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode(errors="replace")


def verdict(*request, **more):
    """The reason for a refusal, or else the status."""
    status, body = call(*request, **more)
    return json.loads(body)["denied"]["reason"] if status == 403 else str(status)


def attempt(action, *arguments, **more):
    """The result, or the reason why there is none."""
    try:
        return action(*arguments, **more)
    except agent.Denied as denied:
        return denied.reason
    except agent.Failed as failed:
        return f"failed {failed.status}"


def read(name="record"):
    status, body = call(f"http://cloister/vault/{name}")
    assert status == 200, body
    return body
