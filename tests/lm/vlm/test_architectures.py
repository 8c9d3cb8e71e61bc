"""Every architecture of mlx-vlm, patched against stock."""

import json

import pytest

pytest.importorskip("mlx_vlm")

import mlx.core as mx

from bench.report import filled
from mlx_ops.runtime.internals.transforms import without_compile
from tests.lm.vlm.survey import PAGE, RECORD, listing, outcome, surveyed

EXPECTED = json.loads(RECORD.read_text())
SAMPLE = """
deepseek_v4 gemma3 gemma4 gpt_oss idefics3 lfm2_vl llava mamba2 mllama paligemma pixtral qwen2_5_vl
qwen3_5_moe qwen3_next qwen3_vl
"""


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.exhaustive] * (n not in SAMPLE.split())) for n in EXPECTED],
)
def test_it_matches_stock_and_gets_what_is_recorded(name):
    with mx.stream(mx.cpu), without_compile():
        assert outcome(name) == EXPECTED[name]


def test_the_docs_list_every_architecture():
    assert set(surveyed()) == set(EXPECTED), "run python -m tests.lm.vlm.survey"
    assert PAGE.read_text("utf-8") == filled(PAGE, {"mlx-vlm": listing(EXPECTED)})
