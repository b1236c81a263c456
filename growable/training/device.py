"""Chooses a device and a precision."""

import os
import platform
import warnings
from functools import cache

import torch


def select_device(setting: str) -> torch.device:
    """Fall back to the CPU if the GPU is missing, so that a run copied from another machine still resumes.

    Under torchrun, the local rank is added to the GPU index in `setting`.
    """
    if setting == "cpu" or not has_device("cuda" if setting == "auto" else setting):
        return torch.device("cpu")
    return torch.device("cuda", _parse_device_index(setting) + int(os.environ.get("LOCAL_RANK", 0)))


def _parse_device_index(setting: str) -> int:
    return int(setting.partition(":")[2] or 0)


def has_device(setting: str) -> bool:
    if not setting.startswith("cuda"):
        return True
    first_index = _parse_device_index(setting)
    if first_index + int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.cuda.device_count():
        return False
    return _is_gpu_usable(first_index + int(os.environ.get("LOCAL_RANK", 0)))


@cache
def _is_gpu_usable(index: int) -> bool:
    """`device_count` includes GPUs that cannot run a kernel, as with an old driver or a build for other GPUs."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return bool(torch.ones(1, device=f"cuda:{index}").add_(1).item())
    except RuntimeError, AssertionError:
        return False


def get_available_memory(device: torch.device) -> int | None:
    """Return the bytes of GPU memory that other processes do not hold, or None for the CPU."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) if device.type == "cuda" else None


@cache
def select_dtype(setting: str, device: torch.device) -> torch.dtype:
    if setting == "auto":
        setting = "bf16" if _has_bf16(device) else "fp32"
    return torch.bfloat16 if setting == "bf16" else torch.float32


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False) and _is_fused_in_bf16(device)
    # On x86, oneDNN also claims bf16 where it only emulates it, which is slower than fp32.
    is_native = platform.machine().lower() in ("aarch64", "arm64") or torch.cpu._is_avx512_bf16_supported()
    return is_native and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _is_fused_in_bf16(device: torch.device) -> bool:
    """Only recent cuDNN versions have a bf16 LSTM. Without it torch loops over timesteps, which is slower than fp32."""
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng([device]):
        lstm = torch.nn.LSTM(8, 8, device=device, dtype=torch.bfloat16)
        outputs = lstm(torch.zeros(2, 1, 8, device=device, dtype=torch.bfloat16))[0]
    return "Cudnn" in type(outputs.grad_fn).__name__
