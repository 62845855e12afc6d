"""What is done to a model with data, outside training: placing, editing labels, compressing and finishing."""
