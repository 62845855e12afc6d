"""The `hf-mixradix` command: a thin layer over the library."""
