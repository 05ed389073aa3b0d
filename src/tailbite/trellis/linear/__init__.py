"""The linear operator on packed weights, and a checkpoint's tensors of one layer."""
