"""The model that is converted: its stored tensors, and running its blocks one at a time."""
