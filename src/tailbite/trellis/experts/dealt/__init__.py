"""A mixture's experts for a batch of decodes: both products in one launch."""
