"""The arrays on which attention's kernels are verified."""

import mlx.core as mx
import numpy as np

from mlx_ops.ops.attention import shared_prompts, summaries
from mlx_ops.ops.attention.arguments import UNLIMITED, Options
from mlx_ops.ops.attention.variants import block_mask
from mlx_ops.runtime.launch import Arrays, Named
from mlx_ops.runtime.verification.examples import Maker

_PROMPT_TOKENS, _FIRST_COMPLETION = 21, 17


def _window(options: Options) -> int:
    reach = options.before if options.lookback is None else options.lookback
    return reach if reach < UNLIMITED else 0


def case_of(options: Options) -> str:
    """The causal rule and the window are run-time values, which no kernel's name shows."""
    return "causal" * (options.after == 0) + "windowed" * bool(_window(options))


def _shared_prompt_ids(length: int) -> mx.array:
    """A prompt with a short completion, and then one that fills the row."""
    places, second = np.arange(length), _PROMPT_TOKENS + _FIRST_COMPLETION
    completions = np.searchsorted([_PROMPT_TOKENS, second], places, "right")
    return shared_prompts.ids_of(0, completions, places - _FIRST_COMPLETION * (completions == 2))


def example(
    options: Options, quantization: tuple[int, int] | None, arrays: Arrays, make: Maker
) -> Arrays:
    """Arrays with the same heads. `quantization` is the bits and group size of any codes."""
    a = options.named(arrays)
    (batch, heads, queries, size), (_, kv_heads, keys, _) = a["q"].shape, a["k"].shape
    batch, dtype, length = make.batch(batch), a["q"].dtype, make.length(keys, _window(options))
    queries = length if queries == keys else min(make.length(queries), length)

    def heads_of(count: int, tokens: int, features: int, std: float = 1.0) -> mx.array:
        return make.normal((batch, tokens, count, features), dtype, std).swapaxes(1, 2)

    spread = max(1.5, (options.cap or 0) / 8)  # Scores must be large enough to meet their cap.
    found: Named = {"q": heads_of(heads, queries, size, spread / (options.scale * size**0.5 or 1))}
    for name in "kv":
        if quantization is None:
            found[name] = heads_of(kv_heads, length, a[name].shape[3])
        else:
            bits, group_size = quantization
            floats = heads_of(kv_heads, length, a[name].shape[3] * 32 // bits)
            triple = mx.quantize(floats, group_size, bits)
            found.update(zip((name, f"{name}_scales", f"{name}_biases"), triple, strict=True))
    if "sinks" in a:
        found["sinks"] = make.normal((heads,), a["sinks"].dtype, 3.0)
    if "segments" in a and options.lookback is None:
        ids = make.segments(batch, length, a["segments"].dtype)
        found["segments"] = ids if queries == length else mx.minimum(ids, 0)  # A cache has padding.
    elif "segments" in a:
        found["segments"] = mx.broadcast_to(_shared_prompt_ids(length), (batch, length))
    if "query_segments" in a:
        found["query_segments"] = found["segments"][:, :queries]
    if "summaries" in a:
        found["summaries"] = summaries.of_segments(found["segments"])
    if (mask := a.get("mask")) is not None:
        whole = batch, heads, queries, length
        shape = [n if real > 1 else 1 for n, real in zip(whole, mask.shape, strict=True)]
        shown = make.uniform(shape) < 0.8
        shown &= mx.arange(shape[3]) // summaries.CELL != 1  # The kernels skip those keys.
        added = mx.where(shown, make.normal(shape, mask.dtype), -mx.inf)
        found["mask"] = shown if mask.dtype == mx.bool_ else added
    if options.mask_mod is not None:
        rows, own_heads = a["cells"].shape[:2]
        found |= block_mask.example(
            options.mask_mod, (min(rows, batch), own_heads, queries, length), a
        )
    return [found[name] for name in options.names]
