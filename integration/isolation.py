"""Keeps vLLM on the loopback address and on one thread a process, and its reports at home. Import it before vLLM."""

import os

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    OMP_NUM_THREADS="1",
    NUMBA_NUM_THREADS="1",
)
