"""A backbone with no pretraining: the weighted sum of one vector for each of a text's n-grams."""
