"""A bag-of-n-grams backbone, which needs no pretraining: the IDF-weighted sum of a text's n-gram embeddings."""
