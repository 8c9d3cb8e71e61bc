"""Every architecture of mlx-lm, patched against stock."""

import re

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx

from tests.lm.architectures import names
from tests.lm.survey import OUTCOMES, PAGE, outcome


def documented():
    """The outcome that docs/models.md gives each architecture."""
    lists = dict(
        re.findall(r"- \*\*(.+?)\*\* \(\d+\): (.+?)\.\n", PAGE.read_text("utf-8"), re.DOTALL)
    )
    return {
        n: key
        for key, title in OUTCOMES.items()
        for n in re.findall(r"[\w-]+", lists.get(title, ""))
    }


@pytest.mark.parametrize("name", names())
def test_it_matches_stock_as_the_docs_say(name):
    mx.disable_compile()  # On the CPU it would start a C++ compiler for each activation.
    try:
        with mx.stream(mx.cpu):
            found = outcome(name)
    finally:
        mx.enable_compile()
    assert found == documented().get(name, found), "run python -m tests.lm.survey"


def test_nearly_all_train_without_logits():
    assert sum(key in ("packs", "tiled") for key in documented().values()) >= 110
