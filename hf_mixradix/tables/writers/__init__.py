"""One writer for each kind of output file. Each takes `Block`s of rows, and holds only one at a time."""
