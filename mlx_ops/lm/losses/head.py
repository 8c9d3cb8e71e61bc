"""Finds a model's head and what follows it, so that a loss can take the place of both.

The search runs a copy of the model whose weights are all NaN, and whose last projection returns a
row of test logits. A finite result then depends on those logits alone. That computes almost
nothing, and also works inside `mx.compile`.
"""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

import mlx_ops
from mlx_ops.lm.layers.examples import logits_for, some_tokens
from mlx_ops.lm.layers.groups import Groups, Segments, is_rope, rope_for
from mlx_ops.lm.losses.dropout import RepeatedDropout
from mlx_ops.ops.linear_losses.heads import read_module
from mlx_ops.patching import forward as forward_pass
from mlx_ops.patching.copies import (
    copied,
    has_positions_for,
    intercepted,
    remembered,
    without_last_call,
    without_weights,
)
from mlx_ops.patching.levers import model_levers
from mlx_ops.patching.levers.layers import child_at
from mlx_ops.runtime.internals.transforms import without_compile
from mlx_ops.runtime.launch import Arrays

_TINY, _HUGE = 2.0**-20, 2.0**40
_LOGITS_READ_ON_EACH_CALL = 256  # The search for the head has read them all.


class BeforeHead(NamedTuple):
    """A forward pass whose logits are `softcap(scale * head(hidden))`."""

    hidden: mx.array
    head: nn.Module
    scale: float
    softcap: float | None


class Found(NamedTuple):
    """The name of a model's head, or else why the model must make its own logits."""

    name: str | None
    reason: str = ""


def classes_of(module: Any) -> int:
    head = read_module(module)
    assert head is not None
    return head.classes


def _intercepting(head: nn.Module, project: Callable[[mx.array], mx.array]) -> nn.Module:
    """A copy of `head` that makes logits by `project`. An embedding still looks up tokens."""
    return intercepted(
        head,
        "as_linear" if hasattr(head, "as_linear") else "__call__",
        lambda _, hidden: project(hidden),
    )


@cache
def _test_logits(classes: int) -> np.ndarray:
    """A tiny logit shows the scale, and a huge one the cap. The others check both."""
    return np.r_[_TINY, _HUGE, 20 * np.sin(np.arange(classes))][:classes].astype(np.float32)


def _scale_and_cap(
    output: Any, classes: int, count: int | None = None
) -> tuple[float, float | None] | None:
    """The scale and cap that turn the first `count` test logits into `output`, if any do."""
    if not isinstance(output, mx.array) or output.shape != (1, 1, classes) or classes < 3:
        return None
    given = _test_logits(classes)[:count].astype(np.float64)
    got = np.array(output.astype(mx.float32)).ravel()[:count].astype(np.float64)
    scale, limit = float(got[0] / _TINY), abs(float(got[1]))
    cap = limit if limit < abs(scale) * _HUGE / 2 else None
    if not np.isfinite(got).all() or cap == 0:
        return None
    want = given * scale if cap is None else cap * np.tanh(given * scale / cap)
    return (scale, cap) if np.allclose(got, want, rtol=1e-5, atol=1e-7) else None


def _call_copy(
    model: Any,
    tokens: mx.array,
    inputs: dict[str, Any],
    segments: Segments | None,
    head: nn.Module | None = None,
) -> tuple[Any, Arrays]:
    """The output of a copy of the model, and what any `head` was called on.

    That head gives the test logits. The copy keeps the segments apart, and repeats its dropout.
    """
    dropout, seen, shares_prompts = RepeatedDropout(), [], isinstance(segments, Groups)

    def project(hidden: mx.array) -> mx.array:
        seen.append(hidden)
        return mx.array(_test_logits(classes_of(head)))[None, None]

    def replacement(node: Any) -> Any:
        if node is head and head is not None:
            return _intercepting(head, project)
        if shares_prompts and is_rope(node):
            return rope_for(node, lambda: segments)
        return dropout.in_place_of(node)

    model = model_levers.for_a_pass(copied(model, replacement), tokens.size)
    # Some of mlx-vlm's models are given their positions beforehand, along with the embeddings.
    if isinstance(model, nn.Module) and not (inputs and has_positions_for(model, tokens)):
        model = without_last_call(model)
    must_fuse = bool((fitted := model_levers.levers_of(model)) and fitted.must_fuse)
    readers: list[str] = []
    with forward_pass.entered(segments=segments, must_fuse=must_fuse, segment_readers=readers):
        output = logits_for(model, tokens, **inputs)
    if segments is not None and inputs and not readers:
        # The check of packing runs on text, and cannot see what other inputs change.
        raise ValueError(
            f"[mlx_ops.lm] this model cannot take segments together with {', '.join(inputs)}: "
            "it then makes a mask of its own, under which a document sees the one before."
        )
    dropout.finish()
    return output, seen


def _last_projection(model: nn.Module, tokens: mx.array) -> nn.Module | None:
    """The last Linear or Embedding that the model calls with as many outputs as it has logits."""
    calls = []

    def recording(node: Any) -> nn.Module | None:
        def project(hidden: mx.array) -> Any:
            calls.append(node)
            return getattr(node, "as_linear", node)(hidden)

        return _intercepting(node, project) if read_module(node) else None

    classes = logits_for(copied(model, recording), tokens).shape[-1]
    return next((head for head in reversed(calls) if classes_of(head) == classes), None)


def _find(model: nn.Module) -> Found:
    """The copy's weights are NaN, so a result that needs more than the test logits is NaN too."""
    tokens, probe = some_tokens(2), without_weights(model)
    vars(probe).pop(model_levers.ATTRIBUTE, None)
    try:
        # A shapeless function that MLX first traces under a gradient keeps the shape of that call.
        with mlx_ops.use_backend("reference"), forward_pass.apart(), without_compile():
            if (head := _last_projection(probe, tokens)) is None:
                return Found(None, "its logits do not come from a Linear or an Embedding")
            scoring = _scale_and_cap(_call_copy(probe, tokens, {}, None, head)[0], classes_of(head))
    except Exception as error:  # The model's own call will raise it, if it is a real fault.
        return Found(None, f"it could not be run on two tokens ({type(error).__name__})")
    if scoring is None:
        return Found(None, "more than a scale or a softcap follows its head")
    return Found(next(name for name, module in probe.named_modules() if module is head))


def find_head(model: Any) -> Found:
    if not isinstance(model, nn.Module):
        return Found(None, "it is not an nn.Module")
    return remembered(model, _find)


def _say_why(model: nn.Module) -> None:
    warnings.warn(
        f"[mlx_ops.lm] this model makes all its logits for the loss: {find_head(model).reason}. "
        "To avoid that, its logits must come from one nn.Linear or nn.Embedding, with at most a "
        "scale and a softcap after it.",
        stacklevel=1,
    )


def forward(
    model: Any, tokens: mx.array, inputs: dict[str, Any], segments: Segments | None
) -> BeforeHead | mx.array:
    """The model's forward pass up to its head, or else its own logits.

    The head is made to return the test logits, from which this call's scale and cap are read.
    """
    if (name := find_head(model).name) is not None:
        head = child_at(model, name)
        output, seen = _call_copy(model, tokens, inputs, segments, head)
        scoring = _scale_and_cap(output, classes_of(head), _LOGITS_READ_ON_EACH_CALL)
        if len(seen) == 1 and scoring is not None:
            return BeforeHead(seen[0], head, *scoring)
    elif isinstance(model, nn.Module):
        remembered(model, _say_why)
    own: mx.array = _call_copy(model, tokens, inputs, segments)[0]
    return own
