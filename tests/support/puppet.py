"""Put after the prelude: an agent that does whatever it is told, as a hijacked one would.

As a client it runs its argument. As a server it runs each request's `code`, with `data` beside it, and answers with
what that yields, a line each.
"""

import http.server
import json
import os
import sys
import textwrap
import time
import urllib.request

memory = {}


def url(peer):
    return os.environ[peer.upper()]


def order(code, data=None):
    return json.dumps({"code": code, "data": data})


def tell(peer, code, data=None, context="one"):
    """The peer's lines, or why there are none."""
    status, body = globals()["call"](url(peer), order(code, data), {"Conversation-Id": context})
    if status == 200:
        return " | ".join(body.splitlines())
    answer = json.loads(body)
    return answer["denied"]["reason"] if "denied" in answer else f"{status} {answer['error']}"


def stream(peer, code):
    """Prints each line as it comes, and then how it ended."""
    with urllib.request.urlopen(url(peer), order(code).encode()) as response:
        try:
            while piece := response.read1():
                print(piece.decode(), end="")
            print("whole")
        except http.client.IncompleteRead:
            print("cut off")


class Puppet(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        names = {**globals(), "data": asked["data"], "headers": self.headers, "sleep": time.sleep}
        exec("def lines():\n" + textwrap.indent(asked["code"], " "), names)
        for number, line in enumerate(names["lines"]()):
            if number == 0:
                self.send_response(200)
                self.send_header("Transfer-Encoding", "chunked")
                self.end_headers()
            piece = f"{line}\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


if __name__ == "__main__" and "PORT" in os.environ:
    http.server.ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Puppet).serve_forever()
elif __name__ == "__main__":
    exec(sys.argv[1])
