"""The compressor, which pools runs of tokens into entries."""
