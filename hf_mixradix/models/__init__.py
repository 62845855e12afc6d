"""A backbone joined to a head: the config, the label names, the forward pass, loading and saving."""
