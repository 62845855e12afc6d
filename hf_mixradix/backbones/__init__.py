"""Features from any Transformers model, with no code for a particular architecture."""
