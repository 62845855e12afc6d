"""Benchmarks. Each module is one command that prints a table and writes it as JSON."""
