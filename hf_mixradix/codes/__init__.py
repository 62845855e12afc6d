"""Arithmetic on label codes: converting ids to digits, choosing radices, and assigning codes. No Transformers here."""
