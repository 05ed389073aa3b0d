"""The Triton kernels, which serve every card, format and option."""
