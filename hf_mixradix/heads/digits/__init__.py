"""The kinds whose weights belong to digits, and the walk over their axes."""
