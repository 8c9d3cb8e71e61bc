"""Every public function is documented in full, and its example runs."""

import doctest
import importlib
import inspect
import re

import mlx.core as mx
import pytest

import mlx_ops
import mlx_ops.testing

MODULES = [mlx_ops, mlx_ops.optimizers, mlx_ops.testing]
if importlib.util.find_spec("mlx_lm"):
    MODULES.append(importlib.import_module("mlx_ops.lm"))
PUBLIC = {
    f"{module.__name__}.{name}".removeprefix("mlx_ops."): value
    for module in MODULES
    for name in module.__all__
    if callable(value := getattr(module, name))
    and not (inspect.isclass(value) and issubclass(value, Exception | mlx_ops.BlockMask))
}
RETURNS_NOTHING = ("unpatch", "lm.unpatch", "testing.check_map")


def run_example(name):
    names = {"mx": mx, "mlx_ops": mlx_ops}
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), names, name, None, 0)
    results = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert results.attempted > 0
    assert results.failed == 0, "The captured output shows how."


@pytest.mark.parametrize("name", PUBLIC)
def test_it_describes_its_arguments_and_its_result(name):
    doc = inspect.getdoc(PUBLIC[name])
    for argument in inspect.signature(PUBLIC[name]).parameters:
        assert re.search(rf"^    \**{argument}: \S", doc, re.MULTILINE), argument
    if name not in RETURNS_NOTHING and not inspect.isclass(PUBLIC[name]):
        assert re.search(r"^(Returns|Yields):", doc, re.MULTILINE)


@pytest.mark.lazy
@pytest.mark.parametrize("name", [name for name in PUBLIC if not name.startswith("testing.")])
def test_its_example_runs(backend, name):
    run_example(name)


@pytest.mark.parametrize("name", ["check_map", "emulate_metal"])
def test_an_example_that_needs_the_emulator_runs(emulator, name):
    with mx.stream(mx.cpu):
        run_example(f"testing.{name}")
