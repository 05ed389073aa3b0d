"""The parts of a decoder. Each holds a model's modules, and runs them through the quickest kernels that serve them."""
