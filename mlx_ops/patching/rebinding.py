"""Gives a function other meanings for some of its global names, and changes no module.

Models reach attention, masks and activations through global names. A rebound function has the same
code over other globals. Those look each name up in the real globals as they are at that moment, and
give our function wherever they find a stock one that is replaced. The functions and modules that
they find are rebound in turn, so it does not matter by which name or helper a model gets there.
"""

import builtins
import sys
from collections.abc import Callable, Mapping
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from mlx_ops.patching.table import find
from mlx_ops.runtime.prediction.stand_in_names import REPLACED

# No model's code is in these packages.
_LIBRARIES = {"mlx", "mlx_ops", "numpy", *sys.stdlib_module_names} - {"__main__"}
_TRANSFORMER = "mlx.nn.layers.transformer"  # It is the exception, as it calls attention.
_BUILTINS = vars(builtins)


def is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES and module_name != _TRANSFORMER


def _is_namespace(value: Any) -> bool:
    """Whether it is a class that only holds static functions, and so is used as a module is."""
    if type(value) is not type or value.__bases__ != (object,) or is_library(value.__module__):
        return False
    kinds = set(map(type, vars(value).values()))
    return staticmethod in kinds and kinds.isdisjoint((FunctionType, classmethod, property))


class _Globals(dict[str, Any]):
    def __init__(self, real: dict[str, Any], rebinding: "Rebinding") -> None:
        # Python reads these few without asking `__missing__`.
        super().__init__({name: value for name, value in real.items() if name.startswith("__")})
        self._real, self._rebinding = real, rebinding

    def __missing__(self, name: str) -> Any:
        if name not in self._real:
            return _BUILTINS[name]
        known = self._rebinding.known.get(id(value := self._real[name]))  # It saves a call.
        found = known[1] if known else self._rebinding(value)
        # A decode step looks up `mx` in every layer, so the names of libraries are kept.
        if type(value) is ModuleType and is_library(value.__name__):
            self[name] = found
        return found


class _Module:
    def __init__(self, real: ModuleType | type, rebinding: "Rebinding") -> None:
        self.__real, self.__rebinding = real, rebinding

    def __getattr__(self, name: str) -> Any:
        value = self.__rebinding(getattr(self.__real, name))
        # The names in a library are kept too, unless a dry run changes them.
        if is_library(self.__real.__name__) and name not in REPLACED:
            setattr(self, name, value)
        return value


class Rebinding:
    """Gives what a rebound function sees in place of a value.

    Args:
        functions: For the path of each stock function, ours, which takes the stock one first.
    """

    def __init__(self, functions: Mapping[str, Callable[..., Any]]) -> None:
        self._functions = functions
        # Each function or module that has been met, by its `id`, and what stands for it.
        self.known: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if (known := self.known.get(id(value))) is not None:
            return known[1]
        if not callable(value) and not isinstance(value, ModuleType | classmethod):
            return value
        self.known[id(value)] = value, value  # A function's closure may hold the function.
        self.known[id(value)] = value, (found := self._in_place_of(value))
        return found

    def _in_place_of(self, value: Any) -> Any:
        for path, ours in self._functions.items():
            if value is find(path):
                return MethodType(ours, value)  # Python calls a method faster than a partial.
        if isinstance(value, ModuleType):
            leads_to_one = any(path.startswith(f"{value.__name__}.") for path in self._functions)
            return _Module(value, self) if leads_to_one else value
        if _is_namespace(value):
            return _Module(value, self)
        if isinstance(value, staticmethod | classmethod):
            return type(value)(self(value.__func__))
        # What `mx.compile` or `mx.vmap` returns passes for a function under `isinstance`. A rebound
        # copy of it would lose the transform.
        if type(value) is FunctionType and not is_library(value.__globals__.get("__name__")):
            return self._rebound(value)
        return value

    def _cell(self, cell: CellType) -> CellType:
        try:
            value = cell.cell_contents
        except ValueError:  # The variable has no value yet.
            return cell
        return cell if (new := self(value)) is value else CellType(new)

    def _rebound(self, function: FunctionType) -> FunctionType:
        new = FunctionType(
            function.__code__.replace(),  # Python specializes code for the globals that it sees.
            _Globals(function.__globals__, self),
            function.__name__,
            function.__defaults__,
            tuple(map(self._cell, function.__closure__ or ())),
        )
        new.__kwdefaults__ = function.__kwdefaults__
        vars(new).update(vars(function))
        return new
