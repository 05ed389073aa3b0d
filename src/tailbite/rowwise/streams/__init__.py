"""DeepSeek-V4's four residual streams: what each half of a block reads from them, and how its result joins them."""
