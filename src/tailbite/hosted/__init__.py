"""Where transformers' own code runs the model: on our pages through KVCache, or on a cache of its own."""
