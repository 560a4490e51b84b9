"""An attention layer behind a small and unreliable HTTP service, to try jax-extract on.

    python examples/http_server.py

It takes at most 64 sequences of 8 tokens of width 4, and fails one request in ten.
"""

import json
import random
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np

MAX_BATCH, MAX_LENGTH = 64, 8


def serve(layer: Callable[[np.ndarray], np.ndarray], port: int, failures: float) -> HTTPServer:
    luck = random.Random(0)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            X = np.array(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if len(X) > MAX_BATCH or X.shape[1] > MAX_LENGTH:
                self.send_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
            elif luck.random() < failures:
                self.send_error(HTTPStatus.SERVICE_UNAVAILABLE)
            else:
                self.send_response(HTTPStatus.OK)
                self.end_headers()
                self.wfile.write(json.dumps(layer(X).tolist()).encode())

        def log_message(self, *arguments: object) -> None:
            """Thousands of requests are not worth a line each."""

    return HTTPServer(("127.0.0.1", port), Handler)


if __name__ == "__main__":
    import jax_extract as jx

    rng = np.random.default_rng(0)
    secret = jx.Attention(W=rng.normal(size=(3, 4, 4)), v=rng.normal(size=(3, 4)))
    print("Serving on http://127.0.0.1:8000")
    serve(secret, port=8000, failures=0.1).serve_forever()
