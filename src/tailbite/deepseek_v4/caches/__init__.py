"""The FP8 caches of keys and of the indexer."""
