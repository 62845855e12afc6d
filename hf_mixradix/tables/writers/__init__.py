"""Writing predictions beside the input's rows. `output.py` is the entry point, and each format has a module."""
