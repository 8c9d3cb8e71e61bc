"""Runs a command of `python -m mlx_ops.lm` without starting a process."""

import importlib
import sys

from mlx_lm.tuner import datasets

from mlx_ops.lm.__main__ import main
from mlx_ops.lm.cli import commands


def in_this_process(monkeypatch, name, *flags):
    """The command replaces functions of mlx-lm, and `monkeypatch` puts them back."""
    for module in (importlib.import_module(commands.MODULES[name]), datasets):
        for key, value in list(vars(module).items()):
            monkeypatch.setattr(module, key, value)
    monkeypatch.setattr(sys, "argv", ["mlx_ops.lm", name, *map(str, flags)])
    main()
