"""One reader for each file format. Each returns a `Source` of raw cells, which `reading.py` makes texts and labels."""
