"""Mixed precision: products in bfloat16, everything else and all weights in float32."""

import torch


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware itself multiplies in it; emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


def autocast(device: torch.device, enabled: bool) -> torch.autocast:
    """Inside, products are in bfloat16 if `enabled`."""
    # Cached casts of the weights would go stale in a CUDA graph, and lose their gradient after a no_grad pass.
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)
