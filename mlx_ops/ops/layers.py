"""Tells which kind of layer a module is, for the ops that read a layer's fields."""

from collections.abc import Collection
from typing import Any

# A subclass that computes what its base computes, as a patched class does, names the base here.
STOCK_ATTRIBUTE = "_mlx_ops_stock"


def stock_class(cls: type) -> type:
    """The class that a patched class was made from, or else the class itself."""
    found: type = vars(cls).get(STOCK_ATTRIBUTE, cls)
    return found


def is_one_of(module: Any, classes: Collection[Any]) -> bool:
    """Whether the module is of one of these very classes, patched or not."""
    return stock_class(type(module)) in classes
