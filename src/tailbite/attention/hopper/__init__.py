"""The prefill of sm_90, in CUDA."""
