"""Every architecture of mlx-lm, patched against stock."""

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx

from bench.report import filled
from tests.lm.architectures import names
from tests.lm.outcomes import EXPECTED
from tests.lm.survey import PAGE, listing, outcome


@pytest.mark.parametrize("name", EXPECTED)
def test_it_matches_stock_and_does_what_is_expected(name):
    mx.disable_compile()  # On the CPU it would start a C++ compiler for each activation.
    try:
        with mx.stream(mx.cpu):
            assert outcome(name) == EXPECTED[name]
    finally:
        mx.enable_compile()


def test_every_architecture_of_mlx_lm_has_an_expected_outcome():
    assert set(names()) == set(EXPECTED), "revise tests/lm/outcomes.py"


def test_the_docs_list_those_outcomes():
    page = filled(PAGE, {"architectures": listing(EXPECTED)})
    assert PAGE.read_text("utf-8") == page, "run python -m tests.lm.survey"
