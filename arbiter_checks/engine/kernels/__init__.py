"""Triton kernels for the work between matrix products. Where Triton cannot run, plain torch does the same work."""

import os
from functools import cache

import torch


def is_enabled(device: torch.device) -> bool:
    """Whether the kernels run on `device`: a GPU from Ampere on, or a CPU under `TRITON_INTERPRET=1`."""
    if device.type == "cuda":
        return _can_compile(device)
    return device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"


@cache
def _can_compile(device: torch.device) -> bool:
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # builds a C extension, as every kernel launcher does
    except Exception:  # Triton is not installed, or has no C compiler or Python headers
        return False
    return True
