"""Tiny models of mlx-vlm, built as its loader builds them."""

import copy
import dataclasses
import importlib
import pkgutil

import mlx.core as mx
import mlx_vlm.models
from mlx.utils import tree_map
from mlx_vlm.utils import update_module_configs

from tests.helpers import normal
from tests.lm import architectures as of_mlx_lm
from tests.lm.vlm.configs import OWN, TEXT, TOP, VISION


def names():
    """The packages of `mlx_vlm.models` that define a model which generates text."""
    found = []
    for each in pkgutil.iter_modules(mlx_vlm.models.__path__):
        module = importlib.import_module(f"mlx_vlm.models.{each.name}") if each.ispkg else None
        if hasattr(getattr(module, "Model", None), "get_input_embeddings"):
            found.append(each.name)
    return found


def _default_type(module, name, otherwise):
    cls = getattr(module, name, None)
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    default = next((each.default for each in fields if each.name == "model_type"), None)
    return default if isinstance(default, str) and default else otherwise


def _config(module, name):
    own = OWN.get(name, {})
    like = own.get("like", name)
    text = of_mlx_lm.config(like)
    if not hasattr(module, "VisionConfig"):
        return TEXT | text | own.get("text", {}) | {"model_type": name}
    kind = {"model_type": _default_type(module, "TextConfig", like)}
    text = TEXT | text.get("text_config", text) | kind | own.get("text", {})
    vision = VISION | {"model_type": _default_type(module, "VisionConfig", "siglip_vision_model")}
    parts = {"text_config": text, "vision_config": vision | own.get("vision", {})}
    return copy.deepcopy(text | TOP | {"model_type": name} | parts | own.get("top", {}))


def tiny(name, **changes):
    """A model with random weights, none of them zero or one."""
    module = importlib.import_module(f"mlx_vlm.models.{name}")
    given, parts = (
        _config(module, name) | changes,
        ["text", "vision", "perceiver", "projector", "audio"],
    )
    config = module.ModelConfig.from_dict(copy.deepcopy(given))
    mx.random.seed(0)
    model = module.Model(update_module_configs(config, module, given, parts))

    def shaken(weight):
        floats = mx.issubdtype(weight.dtype, mx.floating)
        return weight + normal(weight.shape, weight.dtype, std=0.1) if floats else weight

    model.update(tree_map(shaken, model.parameters()))
    return model
