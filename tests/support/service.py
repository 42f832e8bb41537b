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


class Server(ThreadingHTTPServer):
    request_queue_size = 256  # with Python's 5, the kernel drops a burst of connections


@contextmanager
def serving(handler):
    class Quiet(BaseHTTPRequestHandler):
        def do_POST(self):
            handler(self, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

        def log_message(self, *_):
            pass

    with Server(("127.0.0.1", 0), Quiet) as server:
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


@contextmanager
def chat_endpoint(reply):
    """Gives its base URL and its requests. `reply(body)` is the text, or a status and an error's message."""
    requests = []

    def handle(request, body):
        requests.append({**body, "path": request.path, "authorization": request.headers["Authorization"]})
        answer = reply(requests[-1])
        if isinstance(answer, tuple):
            status, content = answer[0], {"error": {"message": answer[1], "type": "invalid_request_error"}}
        else:
            message = {"role": "assistant", "content": answer.removesuffix("<cut>")}
            choice = {"index": 0, "message": message, "finish_reason": "length" if "<cut>" in answer else "stop"}
            status, content = 200, {"id": "1", "object": "chat.completion", "created": 0, "choices": [choice]}
            content["model"] = body["model"]
        request.send_response(status)
        request.send_header("Content-Type", "application/json")
        request.end_headers()
        request.wfile.write(json.dumps(content).encode())

    with serving(handle) as url:
        yield url.replace("/score", "/v1"), requests
