"""Requests a second that examples/serve.py answers on loopback. The clients run on the same machine."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from .common import parser, report
from .features import read_examples, texts_of
from .results import Measurements

ROOT = Path(__file__).parent.parent
HOST = "127.0.0.1"
TIMEOUT_SECONDS = 180
"""The first request waits for the server's imports, and perhaps for its kernels to compile."""
WARM_UP_REQUESTS = 200


@contextlib.contextmanager
def server(model: Path, workers: int) -> Iterator[int]:
    """Run the example for a block, and give its port. Requests queue on the socket until a worker is ready."""
    command = [sys.executable, "-m", "gunicorn", "examples.serve:app", "--worker-class", "asgi", "--preload"]
    command += ["--workers", str(workers), "--no-control-socket", "--log-level", "warning"]
    environment = {**os.environ, "MODEL": str(model.resolve()), "OMP_NUM_THREADS": "1"}
    with socket.create_server((HOST, 0)) as listener:
        port = listener.getsockname()[1]
        command += ["--bind", f"fd://{listener.fileno()}"]
        process = subprocess.Popen(command, cwd=ROOT, env=environment, pass_fds=[listener.fileno()])
    try:
        yield port
    finally:
        process.terminate()
        process.wait(TIMEOUT_SECONDS)


def post(connection: http.client.HTTPConnection, query: object) -> tuple[int, bytes]:
    """Return the status and the body of the answer."""
    connection.request("POST", "/predict", json.dumps(query).encode(), {"Content-Type": "application/json"})
    response = connection.getresponse()
    return response.status, response.read()


def connect(port: int) -> contextlib.closing[http.client.HTTPConnection]:
    return contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=TIMEOUT_SECONDS))


def latencies(port: int, queries: Sequence[object], clients: int) -> list[float]:
    """Return each request's seconds. Every client keeps one connection, and waits for each answer."""

    def client(index: int) -> list[float]:
        seconds = []
        with connect(port) as connection:
            for query in queries[index::clients]:
                start = time.perf_counter()
                status, body = post(connection, query)
                if status != http.HTTPStatus.OK:
                    raise RuntimeError(f"the server answered {status}: {body!r}")
                seconds.append(time.perf_counter() - start)
        return seconds

    with ThreadPoolExecutor(clients) as pool:
        return [one for seconds in pool.map(client, range(clients)) for one in seconds]


def measure(port: int, texts: Sequence[str], size: int, clients: int, requests: int) -> Measurements:
    """Send `requests` queries of `size` texts each."""
    indices = np.arange(requests * size).reshape(requests, size) % len(texts)
    queries = [{"texts": [texts[index] for index in chosen]} for chosen in indices.tolist()]
    latencies(port, queries[:WARM_UP_REQUESTS], clients)
    start = time.perf_counter()
    seconds = latencies(port, queries, clients)
    rate = requests / (time.perf_counter() - start)
    return {
        "texts a request": size,
        "clients": clients,
        "requests a second": rate,
        "texts a second": rate * size,
        "median ms": 1000 * float(np.median(seconds)),
        "99th percentile ms": 1000 * float(np.percentile(seconds, 99)),
    }


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--set", default="onet", help="the data set whose test texts are sent")
    arguments.add_argument("--model", type=Path, required=True, help="a saved model that was trained on it")
    arguments.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    arguments.add_argument("--requests", type=int, default=2000)
    args = arguments.parse_args()
    texts = texts_of(read_examples(args.data / args.set, "test"))
    rows = []
    for workers in args.workers:
        with server(args.model, workers) as port:
            for size, clients in [(1, 1), (1, 8), (64, 8)]:
                measured = measure(port, texts, size, clients, args.requests)
                rows.append({"data": args.set, "workers": workers, **measured})
    report(args, "serving", ["data", "workers", "texts a request", "clients"], rows)


if __name__ == "__main__":
    main()
