"""The default recipe, from texts and labels to a finished model."""
