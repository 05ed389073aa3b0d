"""The indexer, which chooses the entries that a query reads."""
