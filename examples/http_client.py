"""The service of http_server.py, as a function for `jax-extract extract --python`."""

import json
import os
import urllib.request

import numpy as np


def ask(X: np.ndarray) -> list[float]:
    url = os.environ.get("LAYER_URL", "http://127.0.0.1:8000")
    with urllib.request.urlopen(url, json.dumps(X.tolist()).encode(), timeout=30) as response:
        return json.load(response)
