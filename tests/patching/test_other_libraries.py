"""Tiny models of other libraries. A test is skipped unless its library is installed."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

import mlx_ops
from mlx_ops.measure.accuracy import exact
from mlx_ops.patching.watcher import arrays_of
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.exhaustive
IDS = mx.array([[5, 9, 2, 40, 7, 1, 33, 8, 21, 4, 0, 0]])
TEXT = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64}
TEXT |= {"num_attention_heads": 2, "max_position_embeddings": 64}


def floats(*shape):
    return normal(shape, std=1.0)


def whisper():
    module = pytest.importorskip("mlx_whisper.whisper")
    dims = module.ModelDimensions(8, 10, 64, 2, 1, 64, 16, 64, 2, 1)
    return module.Whisper(dims, mx.float32), floats(1, 20, 8), IDS


def flux_2():
    module = pytest.importorskip("mflux.models.flux2.model.flux2_transformer.transformer")
    sizes = {"attention_head_dim": 32, "num_attention_heads": 2, "joint_attention_dim": 16}
    model = module.Flux2Transformer(1, 8, 8, 1, 1, **sizes, axes_dims_rope=(8, 8, 8, 8))
    image, text = (mx.arange(4 * count).reshape(count, 4) for count in (16, 6))
    return model, floats(1, 16, 8), floats(1, 6, 16), 0.5, image, text


def z_image():
    path = "mflux.models.z_image.model.z_image_transformer.attention"
    return pytest.importorskip(path).ZImageAttention(64, 2), floats(1, 20, 64)


def flux_decoder():
    path = "mflux.models.flux.model.flux_vae.common.attention"
    return pytest.importorskip(path).Attention(), floats(1, 512, 4, 4)


def embedding_model(name, **more):
    module = pytest.importorskip(f"mlx_embeddings.models.{name}")
    model = module.Model(module.ModelArgs.from_dict(TEXT | more | {"model_type": name}))
    return model, IDS


# With each model, whether it calls MLX's attention. The others write theirs out.
CASES = {
    "whisper": (whisper, False),
    "flux 2": (flux_2, True),
    "z-image": (z_image, True),
    "flux decoder": (flux_decoder, True),
    "bert": (lambda: embedding_model("bert"), False),
    "xlm-roberta": (lambda: embedding_model("xlm_roberta"), False),
    "modernbert": (lambda: embedding_model("modernbert", local_attention=4), True),
    "qwen 3": (lambda: embedding_model("qwen3", num_key_value_heads=1, head_dim=32), True),
}


def step(model, inputs):
    def loss():
        outputs = arrays_of(model(*inputs))
        return sum((x * normal(x.shape)).sum() for x in outputs), outputs

    (_, outputs), gradients = nn.value_and_grad(model, loss)()
    return [*outputs, mx.concatenate([x.flatten() for _, x in tree_flatten(gradients)])]


@pytest.mark.parametrize("name", CASES)
def test_it_matches_stock_or_is_left_with_a_reason(backend, name):
    mx.random.seed(0)
    (model, *inputs), has_attention = CASES[name][0](), CASES[name][1]
    want = step(model.eval(), inputs)
    report = mlx_ops.patch(model, *inputs)
    assert bool(report) == has_attention, report
    assert has_attention or "only attention by mx.fast" in report
    for ours, stock in zip(step(model, inputs), want, strict=True):
        # mflux rounds some activations to bfloat16, whatever the weights' type.
        tolerance = 3e-2 if name in ("flux 2", "flux decoder") else 3e-4
        assert_close(ours, stock, tolerance, tolerance * exact(stock).std())
