"""A batch with one small image, in the form that each architecture takes."""

import mlx.core as mx
from mlx_vlm.trainer.vlm.cross_entropy.runtime import model_uses_padding_mask

from tests.helpers import normal
from tests.lm.vlm.configs import END, IMAGE, START

_GRID = {"image_grid_thw": [[1, 4, 4]]}
PLACES = ("image_bound", "image_input_idx")  # These inputs say where in the row the image is.
_WHOLE = {"image_masks": [[[1.0] * 16]]}

# The shape of the pixels, the other inputs, the image's tokens, and the architectures.
_FORMS = (
    ((1, 3, 8, 8), {}, 4, "aya_vision gemma3 gemma4 internvl internvl_chat llama4 llmjpvl pixtral"),
    ((1, 3, 8, 8), {}, 4, "nemotron_h_nano_omni"),
    ((1, 3, 8, 8), {}, 16, "llava paligemma plamo2vl"),
    ((1, 8, 8, 3), {}, 4, "falcon_ocr"),
    ((1, 8, 8, 3), {}, 1, "got"),
    ((1, 2, 3, 8, 8), {"image_sizes": [[8, 8]]}, 36, "llava_onevision"),
    ((1, 1, 3, 8, 8), {"pixel_attention_mask": [[[[True] * 8] * 8]]}, 4, "idefics2"),
    ((1, 1, 3, 2, 32), {"tgt_sizes": [[[4, 4]]], "image_bound": [[[2, 3]]]}, 4, "minicpmo"),
    ((1, 1, 16, 12), {"image_input_idx": [[[2, 3, 4, 5]]], **_WHOLE}, 4, "jina_vlm"),
    ((16, 3, 2, 2), _GRID, 4, "paddleocr_vl"),
    ((1, 3, 8, 8), {}, 1, "step3p7"),
    ((1, 3, 8, 8), {"image_sizes": [[8, 8]]}, 4, "mistral3 mistral_large4"),
    ((1, 1, 3, 8, 8), {}, 4, "idefics3 smolvlm"),
    (
        (1, 1, 4, 3, 8, 8),
        {"aspect_ratio_ids": [[1]], "aspect_ratio_mask": [[[1] * 4]]},
        4,
        "mllama",
    ),
    ((16, 24), _GRID, 4, "cohere_compass dots_ocr glm4v glm4v_moe glm5_next glm_ocr indic_ocr"),
    ((16, 24), _GRID, 4, "lfm3_vl minimax_m3_vl muse_glimmer qwen2_5_vl qwen2_vl qwen3_5"),
    ((16, 24), _GRID, 4, "qwen3_5_moe qwen3_vl qwen3_vl_moe qwen4 qwen4_exp qwen4_moe zaya1_vl"),
    ((16, 12), _GRID, 4, "ernie4_5_moe_vl gemma4_unified mage_vl oxr"),
    ((16, 3, 2, 2), {"image_grid_hws": [[4, 4]]}, 4, "kimi_k25 kimi_k3 kimi_vl locateanything"),
    (
        (1, 16, 12),
        {"spatial_shapes": [[4, 4]], "pixel_attention_mask": [[1] * 16]},
        4,
        "d1 lfm2_vl youtu_vl",
    ),
)
WITH_IMAGES = {name: form for *form, names in _FORMS for name in names.split()}


def batch_for(name):
    """A row with an image, if we know the architecture's form, and with padding at its end."""
    ids, inputs = [5, 20, 7, 33, 6, 7, 8, 41, 9], {}
    if name in WITH_IMAGES:
        shape, others, count = WITH_IMAGES[name]
        ids[1:4] = START, *[IMAGE] * count, END
        inputs = {"pixel_values": normal(shape, std=1.0)}
        inputs |= {key: mx.array(value) for key, value in others.items()}
    row = mx.array([[*ids, 0, 0]])
    return {"input_ids": row, "attention_mask": (row > 0).astype(mx.int32), **inputs}


def example_of(model, batch):
    """The arguments and the keywords of a model's call, for `patch`."""
    keywords = {key: x for key, x in batch.items() if key not in ("input_ids", "attention_mask")}
    mask = batch["attention_mask"] if model_uses_padding_mask(model) else None
    return (batch["input_ids"], keywords.pop("pixel_values", None), mask), keywords
