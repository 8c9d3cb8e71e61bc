"""Every family's record is whole, and its checks hold."""

import gc
from pathlib import Path

import mlx.core as mx
import pytest

import mlx_ops
from mlx_ops.families import FAMILIES, trial
from mlx_ops.families.oracle import MAPS
from mlx_ops.measure.accuracy import exact
from mlx_ops.ops.attention.launch_configs import ROUTES
from mlx_ops.ops.linear_losses import launch_configs as tiles
from mlx_ops.runtime import backends
from mlx_ops.runtime.tuned import Tunable

EACH = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)

# The emulator would take minutes over these. test_rows.py and test_maps.py run the same kernels.
SEEN_ELSEWHERE = {"softmax", "softmax capped", "cross_entropy capped", *MAPS} - {"tanh"}


def test_every_folder_of_ops_has_a_record():
    folders = {path.parent.name for path in Path(mlx_ops.__file__).parent.glob("ops/*/__init__.py")}
    assert {family.name for family in FAMILIES} == folders - {"rows", "matmul"}


def test_every_launch_config_is_in_a_record():
    listed = {tunable for family in FAMILIES for tunable in family.tunables}
    made = {each for each in gc.get_objects() if isinstance(each, Tunable)}
    assert {each.name for each in made - listed} <= {"planted"}  # That is one of test_tuner.py.


@EACH
@pytest.mark.parametrize(("name", "capability"), [("metal", 0), ("cuda", 8), ("cuda", 9)])
def test_every_tunable_has_trials_with_valid_candidates(monkeypatch, family, name, capability):
    monkeypatch.setattr(backends, "compute_capability", lambda: (capability, 0))
    monkeypatch.setattr(trial, "large_size", lambda: 1 << 27)
    trials = list(family.trials(name))
    only_on_metal = set() if name == "metal" else {ROUTES["unfused"]}
    wanted = set(family.tunables) - only_on_metal
    assert {each.tunable for each in trials if each.candidates} == wanted
    assert len({(each.key, each.bucket) for each in trials}) == len(trials)
    for each in trials:
        for candidate in each.candidates:
            each.tunable.parse(name, each.dtype, each.bucket, candidate)


@EACH
def test_its_checks_hold(backend, monkeypatch, family):
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 1 << 17)
    mx.random.seed(0)
    for check in family.checks(mlx_ops.backend()):
        if backend == "gpu" or check.name not in SEEN_ELSEWHERE:
            wanted = check.true(*map(exact, check.inputs))
            assert check.error(check.ours(*check.inputs), wanted) <= check.limit, check.name


@EACH
def test_it_has_examples_and_benchmarks(family):
    keys = [(case.group, case.name, case.shape, case.dtype) for case in family.benchmarks()]
    assert family.examples
    assert keys
