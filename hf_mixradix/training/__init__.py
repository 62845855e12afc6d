"""Training with the Transformers Trainer."""
