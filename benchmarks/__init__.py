"""Benchmarks. Each is a command that prints a table and, with `--save`, keeps its rows in `results/`."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
