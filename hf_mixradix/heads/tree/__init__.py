"""The `tree` kind: a table of label rows, an index over them, an objective and a policy."""
