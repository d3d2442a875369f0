"""Which floating-point dtypes can hold a tensor's values, and which suit this CPU."""

import numpy as np
import torch
from torch import Tensor


def cpu_has_bf16() -> bool:
    """Whether this CPU has instructions that multiply in bf16."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def holds_exactly(weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether casting `weight` to `dtype` would change none of its values."""
    if weight.dtype == dtype:
        return True
    if weight.dtype == torch.float32 and dtype == torch.bfloat16 and weight.is_cpu:
        # bf16 is the upper half of fp32, so the lower halves can be tested without making a copy.
        bits_in_use = np.bitwise_or.reduce(weight.detach().numpy().view(np.uint32), axis=None)
        return not bits_in_use & 0xFFFF
    return torch.equal(weight.to(dtype).to(weight.dtype), weight)
