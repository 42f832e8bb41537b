"""A reward service on loopback, whose outages a test controls."""

import json
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def score_of(body):
    return zlib.crc32(body["response"].encode(errors="replace")) % 100 / 100


class Judge:
    def __init__(self):
        self.url, self.answered = "", []
        self.trouble = lambda body: None  # a status in place of the answer, or 0 to drop the connection

    def away_after(self, answers, status=503):
        self.trouble = lambda body: status if len(self.answered) >= answers else None

    def come_back(self):
        self.trouble = lambda body: None


@contextmanager
def serving(handler):
    class Quiet(BaseHTTPRequestHandler):
        def do_POST(self):
            handler(self, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Quiet) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/score"
        finally:
            server.shutdown()


@contextmanager
def judge():
    state, lock = Judge(), threading.Lock()

    def handle(request, body):
        with lock:
            status = state.trouble(body)
            if status is None:
                state.answered.append(body)
        if status != 0:
            request.send_response(status or 200)
            request.end_headers()
            request.wfile.write(json.dumps("busy" if status else score_of(body)).encode())

    with serving(handle) as state.url:
        yield state
