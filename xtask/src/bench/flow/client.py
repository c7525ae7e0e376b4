"""The client of both sides: `client.py TASK SIZE PORT` prints the mean seconds of one operation."""

import http.client
import os
import sys
import time
from collections.abc import Sequence

WARM_UP = 10
task, size, port = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
connection = http.client.HTTPSConnection("localhost", port)


def post(body: bytes | Sequence[bytes], length: int) -> None:
    """The party answers with the length of what it got, and only to the real key."""
    connection.request("POST", "/", body, {"Authorization": os.environ["KEY"], "Content-Length": str(length)})
    response = connection.getresponse()
    answer = response.read()
    if response.status != 200 or int(answer) != length or response.will_close:
        sys.exit(f"the party answered {response.status}: {answer!r}")


def requests(count: int) -> float:
    body = os.urandom(1024)
    start = time.perf_counter()
    for _ in range(count):
        post(body, len(body))
    return (time.perf_counter() - start) / count


def stream(length: int) -> float:
    pieces = [os.urandom(length // 100)] * 100
    start = time.perf_counter()
    post(pieces, length)
    return time.perf_counter() - start


def compartments(count: int) -> float:
    import cloister_agent
    import first

    waited = 0.0
    for _ in range(count):
        start = time.time()
        waited += cloister_agent.open(cloister_agent.spawn(first.started)) - start
    return waited / count


(compartments if task == "compartment" else requests)(WARM_UP)
print({"request": requests, "stream": stream, "compartment": compartments}[task](size))
