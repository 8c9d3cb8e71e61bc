"""The examples of the guides to mlx-lm's models, on a tiny one."""

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx
from mlx.optimizers import SGD
from mlx_lm.tuner.trainer import TrainingArgs

from mlx_ops.runtime.internals.transforms import without_compile
from tests.lm.architectures import tiny, tokens
from tests.pages import run_examples


def test_fine_tuning_and_scoring(folder):
    file, data = folder / "adapters.safetensors", [(row, 0) for row in tokens(8, 12).tolist()]
    args = TrainingArgs(batch_size=2, iters=2, max_seq_length=32, adapter_file=str(file))
    with without_compile():
        page = run_examples("docs/models.md", path=folder, optimizer=SGD(0.1), data=data, args=args)
    assert any(name.endswith("lora_b") and x.any() for name, x in mx.load(str(file)).items())
    assert 1 < page["perplexity"].item() < 1e4


def test_fitting():
    page = run_examples("docs/memory.md", model=tiny("llama"), optimizer=SGD(0.1))
    assert page["plan"].peak < 11e9
