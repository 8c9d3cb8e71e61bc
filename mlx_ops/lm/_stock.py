"""Looks up mlx-lm's names, any of which a later release may have dropped."""

import importlib
from functools import cache
from typing import Any

import mlx.nn as nn


class Missing(nn.Module):
    """Stands for a name that is not there. Our classes can extend it, and no model holds one."""


@cache
def find(path: str) -> Any:
    """What a dotted path names, or `Missing`."""
    module, _, name = path.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        return Missing
