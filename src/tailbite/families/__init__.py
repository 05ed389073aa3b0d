"""From a transformers model to a Decoder: by its family if it has one, and else by a trace of its code."""
