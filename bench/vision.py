"""LoRA steps of mlx-vlm's trainer on rows with one image, patched and stock. Needs mlx-vlm."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
from mlx.utils import tree_map
from mlx_vlm.trainer.peft.utils import get_peft_model
from mlx_vlm.trainer.vlm.cross_entropy.runtime import vlm_sft_loss

from bench.models import METALS_ROUTE, by_route
from bench.shapes import QWEN_HYBRID, SHAPES, Shape, config_of
from mlx_ops import lm
from mlx_ops.families.benchmark import Case, length_cut
from mlx_ops.optimizers import Adam
from mlx_ops.patching.copies import rebuilt
from mlx_ops.runtime.trees import arrays_in

_START, _IMAGE, _END, _FIRST_WORD = 3, 4, 5, 8  # token ids


class Tower(NamedTuple):
    """A vision tower, and the side of its image in patches."""

    layers: int
    hidden: int
    mlp: int
    patch: int
    side: int


_QWEN_TOWER = Tower(24, 1024, 4096, 16, 64)
_GEMMA_3 = Shape("gemma3", 34, 2560, 10240, (8, 4, 256), 262208, (1, 4096))
MODELS = {
    "Qwen3-VL 2B": (SHAPES["Qwen 3 1.7B"]._replace(architecture="qwen3_vl"), _QWEN_TOWER, 4096),
    # With 4,096 tokens, repeated steps of this case run out of an H100's memory.
    "Gemma 3 4B": (_GEMMA_3, Tower(27, 1152, 4304, 14, 64), 2048),
    "Qwen 3.5 4B": (QWEN_HYBRID, _QWEN_TOWER, 8192),
}


def _side(tower: Tower) -> int:
    return max(tower.side // length_cut(), 4)


def _config(module: Any, shape: Shape, tower: Tower) -> Any:
    cut, text = length_cut(), config_of(shape)
    rotated = text["head_dim"] // (8 if shape.architecture == "qwen3_5" else 2)  # pairs of features
    sections = [rotated - 2 * (third := rotated // 3), third, third]
    rope = {"type": "default", "rope_type": "default", "mrope_section": sections}
    layers, heads = max(tower.layers // cut, 4), max(16 // cut, 1)
    vision = {
        **dict.fromkeys(("depth", "num_hidden_layers"), layers),
        **dict.fromkeys(("num_heads", "num_attention_heads"), heads),
        "hidden_size": tower.hidden // 16 * heads,
        "intermediate_size": tower.mlp // cut,
        "out_hidden_size": text["hidden_size"],
        "patch_size": tower.patch,
        "image_size": _side(tower) * tower.patch,
    }
    if shape.architecture == "gemma3":
        vision["model_type"] = "siglip_vision_model"
        text |= {"sliding_window": 1024 // cut, "mm_tokens_per_image": _side(tower) ** 2 // 16}
    elif shape.architecture == "qwen3_vl":
        vision["deepstack_visual_indexes"] = [k * layers // 4 - 1 for k in (1, 2, 3)]
        text["rope_scaling"] = rope
    else:
        text["rope_parameters"] = rope | {"rope_theta": 1e7, "partial_rotary_factor": 0.25}
        text["linear_conv_kernel_dim"] = 4
    ids = dict.fromkeys(("image_token_id", "image_token_index"), _IMAGE)
    ids |= {"vision_start_token_id": _START, "vision_end_token_id": _END}
    parts = {"text_config": text, "vision_config": vision, "model_type": shape.architecture}
    config = module.ModelConfig.from_dict(parts | ids)
    config.text_config = module.TextConfig.from_dict(text)
    config.vision_config = module.VisionConfig.from_dict(vision)
    return config


def _model(shape: Shape, tower: Tower) -> nn.Module:
    """The stock model in bfloat16, with adapters of rank 8 in all of its language model."""
    module = importlib.import_module(f"mlx_vlm.models.{shape.architecture}")
    model = module.Model(_config(module, shape, tower))
    if shape.architecture == "gemma3":  # Its norms multiply by 1 + weight, as in `shapes.build`.
        text = model.language_model
        text.update(tree_map(lambda w: w if w.ndim > 1 else mx.zeros_like(w), text.parameters()))
        # The projector starts as ones, which would leave only the rounding errors of a layer norm.
        projector = model.multi_modal_projector
        size = projector.mm_input_projection_weight.shape
        projector.mm_input_projection_weight = mx.random.normal(size, scale=size[0] ** -0.5)
    model.set_dtype(mx.bfloat16)
    if shape.quantization:
        nn.quantize(model.language_model, **shape.quantization)
    get_peft_model(model, rank=8, alpha=16.0, dropout=0.0, verbose=False)
    for array in arrays_in(model.parameters()):  # Each is made in float32, so one at a time.
        mx.eval(array)
    return model.train()


def _batch(shape: Shape, tower: Tower, length: int) -> dict[str, mx.array]:
    side = _side(tower)
    if shape.architecture == "gemma3":
        count, pixels = side**2 // 16, side * tower.patch
        image = {"pixel_values": mx.random.normal((1, 3, pixels, pixels))}
    else:
        count, image = side**2 // 4, {"image_grid_thw": mx.array([[1, side, side]])}
        image["pixel_values"] = mx.random.normal((side**2, 6 * tower.patch**2))
    ids = mx.random.randint(_FIRST_WORD, shape.vocabulary // length_cut(), (1, length))
    ids[0, 1 : count + 3] = mx.array([_START, *[_IMAGE] * count, _END])
    return {"input_ids": ids, "attention_mask": mx.ones_like(ids), **image}


def _step(
    model: nn.Module, loss: Callable[..., Any], adam: type = optimizers.Adam
) -> Callable[..., Any]:
    """The trainer's step, which it does not compile. The learning rate is 0."""
    optimizer = adam(0.0)

    def step(batch: dict[str, mx.array]) -> Any:
        (value, _), gradients = nn.value_and_grad(model, loss)(model, batch)
        optimizer.update(model, gradients)
        results = [value, mx.concatenate([g.flatten() for g in arrays_in(gradients)])]
        return mx.depends(results, arrays_in([model.trainable_parameters(), optimizer.state]))

    return step


def _inputs(
    shape: Shape, tower: Tower, length: int, route: dict[str, Any], adam: type = optimizers.Adam
) -> list[Any]:
    stock, batch = _model(shape, tower), _batch(shape, tower, length)
    image: Any = {
        name: x for name, x in batch.items() if name not in ("input_ids", "attention_mask")
    }
    lm.patch(patched := rebuilt(stock).train(), batch["input_ids"], verify=False, **image)
    return [
        partial(by_route, route, _step(patched, lm.vlm_loss, adam)),
        _step(stock, vlm_sft_loss),
        batch,
    ]


def vision_cases() -> Iterator[Case]:
    for name, (shape, tower, tokens) in MODELS.items():
        length = tokens // length_cut() + 1
        case = Case(
            "vision",
            f"{name}, LoRA step",
            (1, length),
            mx.bfloat16,
            partial(_inputs, shape, tower, length, {}),
            lambda ours, _, batch: ours(batch),
            lambda _, stock, batch: stock(batch),
            batch=1,
            memory=True,
            exclusive=True,
            tolerance=0.25,
        )
        if shape is QWEN_HYBRID:  # Stock would not fit the device.
            yield case._replace(stock=None)
            continue
        yield case
        yield case._replace(
            name=f"{case.name} with our Adam too",
            inputs=partial(_inputs, shape, tower, length, {}, Adam),
        )
        quantized = shape._replace(quantization={"group_size": 64, "bits": 4})
        yield case._replace(
            name=f"{name}, 4 bits, LoRA step by Metal's route",
            inputs=partial(_inputs, quantized, tower, length, METALS_ROUTE),
        )
