"""One reader for each kind of file. Each returns a `Source`, and none knows what makes a text or a label."""
