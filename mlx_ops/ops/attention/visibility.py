"""Which queries see which keys, in plain MLX.

A weight of 0 does not cancel a NaN. So keys that no query sees are replaced by zeros before any
product, and so are queries that see no key.
"""

import math

import mlx.core as mx

from mlx_ops.ops.attention import shared_prompts
from mlx_ops.ops.attention.arguments import UNLIMITED, Options
from mlx_ops.ops.attention.variants import functions
from mlx_ops.runtime.launch import Arrays, Named


def part_of_mask(mask: mx.array, rows: slice, columns: slice) -> mx.array:
    mask = mask[:, :, rows] if mask.shape[2] > 1 else mask
    return mask[..., columns] if mask.shape[3] > 1 else mask


def _as_bool(mask: mx.array) -> mx.array:
    return mask if mask.dtype == mx.bool_ else mx.not_equal(mask, -math.inf)


def query_ids(a: Named) -> mx.array:
    """The segment ids of the queries. Unless they have their own, those are the last keys'."""
    ids, queries = a.get("query_segments", a["segments"]), a["q"].shape[2]
    return ids if ids.shape[1] == queries else ids[:, ids.shape[1] - queries :]


def indices(options: Options, a: Named, rows: slice, columns: slice) -> Arrays:
    """`b`, `h`, `i` and `j` for these scores."""
    keys = slice(columns.start + options.dropped_keys, columns.stop + options.dropped_keys)
    return functions.indices(a["q"].shape, rows, keys)


def visible(options: Options, a: Named, rows: slice, columns: slice) -> mx.array | None:
    """Which of these scores are not hidden, or None if all."""
    offset = a["k"].shape[2] - a["q"].shape[2]
    positions = slice(rows.start + offset, rows.stop + offset)
    rules = []
    if min(options.before, options.after) < UNLIMITED:
        own = mx.arange(positions.start, positions.stop).reshape(1, 1, -1, 1)
        key = mx.arange(columns.start, columns.stop)
        rules.append((key <= own + options.after) & (key >= own - options.before))
    if "segments" in a:
        ids, of_keys = query_ids(a)[:, None, rows, None], a["segments"][:, None, None, columns]
        if options.lookback is None:
            rules.append((ids == of_keys) & (ids >= 0))
        else:
            rules.append(shared_prompts.sees(ids, of_keys, options.lookback))
    if "mask" in a:
        rules.append(_as_bool(part_of_mask(a["mask"], rows, columns)))
    if options.mask_mod is not None:
        rules.append(options.mask_mod(indices(options, a, rows, columns), a))
    return math.prod(rules[1:], start=rules[0]) if rules else None


def visible_under_mask(options: Options, a: Named) -> mx.array:
    """`visible` for a whole call, but only its mask array if that has no L x S matrix."""
    rows, columns = slice(0, a["q"].shape[2]), slice(0, a["k"].shape[2])
    if a["mask"].shape[2:] != (rows.stop, columns.stop):
        return _as_bool(a["mask"])
    found = visible(options, a, rows, columns)
    assert found is not None
    return found


def seen_keys(shown: mx.array, kv_heads: int) -> mx.array:
    """Which keys some query sees. It broadcasts to the keys, as `seeing_queries` does to those."""
    seen = mx.any(shown, 2)
    if seen.shape[1] > kv_heads:
        seen = mx.any(mx.unflatten(seen, 1, (kv_heads, -1)), 2)
    return seen[..., None]


def seeing_queries(shown: mx.array) -> mx.array:
    return mx.any(shown, 3, keepdims=True)
