"""A whole mixture in one launch, for few rows on a GPU."""
