"""The architectures of mlx-lm on our kernels, which test_architectures.py runs without."""

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx

from mlx_ops import lm
from mlx_ops.runtime.verification import kernels
from tests.lm.outcomes import EXPECTED, NOT_CAUSAL
from tests.lm.steps import our_step, stock_step, with_adapters
from tests.lm.survey import assert_same_step

pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("ignore:.*makes all its logits")]

TRAINABLE = [
    name for name, how in EXPECTED.items() if how != "no gradient" and name not in NOT_CAUSAL
]

# Each of these calls our layers in a way of its own. The others launch what some of these do.
DISTINCT = """
afm7 afmoe bailing_hybrid bailing_moe bailing_moe_linear bailing_moe_v3 deepseek_v3 deepseek_v32
falcon_h1 gear gemma2 gemma3n gemma4_text gpt_bigcode gpt_oss granitemoehybrid hunyuan jamba kimi_k3
lfm2_moe lille-130m llama4 longcat_flash mimo_v2_flash minimax_m3_vl mixtral nemotron_h phixtral
plamo2 qwen3_next talkie
"""
# The emulator leaves these out by default, since other tests run their kinds of layers there.
SLOW = """
afmoe bailing_moe bailing_moe_v3 falcon_h1 gemma2 gpt_oss granitemoehybrid kimi_k3 mixtral phixtral
plamo2 qwen3_next
"""
TYPES = {"bfloat16": (mx.bfloat16, 0), "float16": (mx.float16, 0), "4 bits": (mx.bfloat16, 4)}
VERIFIED = {("qwen3_5", "bfloat16")}


def case(*values, is_sample, is_slow=False):
    marks = [pytest.mark.slow] * is_slow + [pytest.mark.exhaustive] * (not is_sample)
    return pytest.param(*values, marks=marks)


@pytest.mark.parametrize(
    "name", [case(n, is_sample=n in DISTINCT.split(), is_slow=n in SLOW.split()) for n in TRAINABLE]
)
def test_a_lora_step_matches_stock(backend, programs, name):
    want = stock_step(model := with_adapters(name))
    lm.patch(model, verify=False)
    assert_same_step(our_step(model, EXPECTED[name] == "packs"), want, 1e-3)
    assert programs


@pytest.mark.verifies
@pytest.mark.parametrize(
    ("name", "kind"),
    [case(n, kind, is_sample=(n, kind) in VERIFIED) for n in TRAINABLE for kind in TYPES],
)
def test_verification_rejects_no_sound_kernel(backend, name, kind):
    lm.patch(model := with_adapters(name, *TYPES[kind]), verify=False)
    our_step(model, EXPECTED[name] == "packs")
    assert set(kernels._verdicts.values()) == {True}
