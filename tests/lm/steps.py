"""A LoRA step on packed rows, by our kernels and as stock makes it from each document alone."""

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlx_ops import lm
from mlx_ops.patching import forward
from tests.helpers import normal
from tests.lm.architectures import tiny, tokens

DOCUMENTS, PADDING = (7, 10), 3


def with_adapters(name, dtype=mx.float32, bits=0, **changes):
    """A tiny model whose adapters have learned something."""
    (model := tiny(name, **changes)).set_dtype(dtype)
    if bits:
        nn.quantize(model, 32, bits, class_predicate=_can_be_quantized)
    options = {"rank": 8, "scale": 2.0, "dropout": 0.0}
    if name == "gemma3n":  # It reads the weights of some other layers, which so cannot be adapted.
        options["keys"] = ["self_attn.q_proj", "self_attn.v_proj", "mlp.up_proj", "mlp.down_proj"]
    linear_to_lora_layers(model.freeze(), len(model.layers), options)
    model.update(tree_map(lambda w: w + normal(w.shape, std=0.1), model.trainable_parameters()))
    return model


def _can_be_quantized(_, module):
    takes_a_mode = hasattr(module, "to_quantized") and type(module).__name__ != "FusedLinear"
    return takes_a_mode and module.weight.shape[-1] % 32 == 0


def _step(model, loss):
    (value, count), gradients = nn.value_and_grad(model, loss)()
    mx.eval(value, gradients)
    return value, int(count), dict(tree_flatten(gradients))


def _row():
    return tokens(1, sum(DOCUMENTS) + PADDING)


def stock_step(model):
    def loss():
        documents = mx.split(_row(), [DOCUMENTS[0], sum(DOCUMENTS)], 1)[:2]
        losses = [nn.losses.cross_entropy(model(each[:, :-1]), each[:, 1:]) for each in documents]
        return mx.concatenate(losses, 1).mean(), sum(each.size for each in losses)

    with mx.stream(mx.cpu):  # On CUDA, MLX's products with small quantized weights can be wrong.
        return _step(model, loss)


def our_step(model, packs=True):
    """It takes the kernels of a long row. Without `packs`, the documents are padded rows."""
    (first, second), row = DOCUMENTS, _row()
    batch = row, [[0, row.size]], [[0] * first + [1] * second + [-1] * PADDING]
    if not packs:
        rows = mx.concatenate([row[:, :second], row[:, first : first + second]])
        batch = rows, [[0, first - 1], [0, second - 1]]
    with forward.entered(any_size=True):
        return _step(model, lambda: lm.loss(model, *batch))
