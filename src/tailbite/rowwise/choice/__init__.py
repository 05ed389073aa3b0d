"""The choice of a token from each row of logits, and its log-probability."""
