"""Amounts of memory, as people write and read them."""

import os
import re
from typing import Any

import mlx.core as mx

from mlx_ops.runtime import device

_CPU_SHARE = 0.75  # of the machine's memory, as a Mac recommends for its GPU


def parse(op: str, memory: Any) -> int:
    """Bytes, from a number of them or a text such as `"11GB"` or `"10.5 GiB"`."""
    found = re.fullmatch(
        r"(\d+\.?\d*(?:e\+?\d+)?) *(?:([kmgt])(i?))?b?", str(memory).strip().lower()
    )
    if found is not None:
        unit = (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
        if (size := int(float(found[1]) * unit)) > 0:
            return size
    raise ValueError(f"[{op}] memory must be a size, such as 11GB or 10.5GiB, got {memory!r}.")


def available() -> int:
    """The most memory that MLX should hold on the default device."""
    if mx.default_device().type == mx.cpu:
        return int(_CPU_SHARE * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    if mx.metal.is_available():
        return device.gpu_memory()
    free = int(mx.device_info(mx.gpu)["free_memory"])
    return int(0.95 * (free + mx.get_active_memory() + mx.get_cache_memory()))


def text(size: float) -> str:
    unit, name = (2**30, "GiB") if size >= 2**30 else (2**20, "MiB")
    return f"{size / unit:.3g} {name}" if size < 999 * unit else f"{size / unit:,.0f} {name}"
