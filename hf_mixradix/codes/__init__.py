"""Arithmetic on label codes: the codec, the planner and placement. Nothing here knows Transformers."""
