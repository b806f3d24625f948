"""A scripted OpenAI-compatible server on loopback."""

import json
import math
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-a-key-that-must-not-be-written-down"
TOP = [{"token": token, "logprob": math.log(p)} for token, p in (("Yes", 0.6), (" yes", 0.2), ("no", 0.1), ("I", 0.1))]
ANSWER = (200, {"choices": [{"logprobs": {"content": [{"top_logprobs": TOP}]}}]})
HANG_UP = (None, None)


class Handler(BaseHTTPRequestHandler):
    """Notes each request in `server.seen`, and answers with `server.respond(prompt)`."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = request["messages"][0]["content"]
        self.server.bodies.append(request)
        self.server.seen.append((prompt, self.headers))
        status, body = self.server.object_to(request) or self.server.respond(prompt)
        if (status, body) == HANG_UP:
            return
        self.send_response(status)
        for name, value in self.server.response_headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128  # the default of 5 drops some of a batch's connections


@contextmanager
def scripted_server():
    with Server(("127.0.0.1", 0), Handler) as server:
        server.seen = []
        server.bodies = []
        server.object_to = lambda request: None
        server.respond = lambda prompt: ANSWER
        server.response_headers = {}
        server.handle_error = lambda *_: None
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.judge = f"org/judge@{server.url}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def writing(text, finish_reason="stop"):
    """The response of a model that gives no log-probs."""
    choice = {"message": {"content": text}, "finish_reason": finish_reason, "logprobs": None}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 30, "completion_tokens": 5}}
