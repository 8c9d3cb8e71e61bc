"""The backward pass for wide heads, which `kernels/attention/sliced/backward.h` describes."""

import mlx.core as mx

from mlx_ops.ops.attention import regions, slicing
from mlx_ops.ops.attention.launches import Launches
from mlx_ops.ops.attention.regions import Region
from mlx_ops.runtime.launch import Arrays, Named, ceil_div
from mlx_ops.runtime.pacing import Pacer
from mlx_ops.runtime.passes import concatenated

_BLOCKS_EACH = 4  # that a threadgroup of the first step takes
_REGIONS_AT_ONCE = 2


def _scores(launches: Launches, a: Named, region: Region) -> Named:
    s, (batch, kv_heads) = launches.signature, a["k"].shape[:2]
    block = launches.config("sliced_scores").block
    tiles, blocks = ceil_div(region.lengths[0] * s.group, block), ceil_div(region.lengths[1], block)
    stored = (batch, kv_heads, tiles * block, blocks * block), slicing.stored_type(s.units, s.dtype)
    outputs = {
        "p_scratch": stored,
        "ds_scratch": stored,
        "visits": ((batch, kv_heads, tiles, blocks), mx.int32),
    }
    return launches.run("sliced_scores", a, region, outputs, splits=ceil_div(blocks, _BLOCKS_EACH))


def gradients(launches: Launches, a: Named) -> Arrays:
    """The gradients of q, k and v, as `(B, length, heads, features)`."""
    s, (batch, heads, _, _), whole = launches.signature, a["q"].shape, Region.whole(a)
    score_bytes = 2 * batch * heads * slicing.stored_type(s.units, s.dtype).size
    room = max(slicing.WORKSPACE_RATIO * a["q"].nbytes, slicing.MIN_WORKSPACE_BYTES)
    most = min(room // score_bytes, launches.max_scores(a))
    all_regions = [
        *regions.by_queries(launches.options, whole, most, launches.config("sliced_scores").block)
    ]
    pacer, found = Pacer(launches.context, _REGIONS_AT_ONCE * room), []
    earlier: dict[slicing.Pass, mx.array] = {}

    for region in all_regions:
        scores = _scores(launches, a | {"statistics": pacer.wait(a["statistics"])}, region)
        visits, (queries, keys), totals = {"visits": scores["visits"]}, region.lengths, {}
        inputs = visits | {"weights": scores["ds_scratch"], "factor": a["k"][:, :, region.keys]}
        outputs = {"gradient": ((batch, queries, heads, s.sizes[0]), s.dtype)}
        found.append(launches.run("sliced_queries", a, region, outputs, inputs)["gradient"])

        # The last region has all the keys, and rounds the sums over all regions.
        dtype = s.dtype if region is all_regions[-1] else mx.float32
        for kernel, weights, factor in zip(
            slicing.PRODUCTS[1:], ("ds_scratch", "p_scratch"), ("q", "cotangent"), strict=True
        ):
            inputs = visits | {
                "weights": scores[weights],
                "factor": a[factor][:, :, region.queries],
            }
            inputs |= {"earlier": earlier[kernel]} if earlier else {}
            outputs = {"gradient": ((batch, keys, a["k"].shape[1], a[factor].shape[3]), dtype)}
            known = earlier[kernel].shape[1] if earlier else 0
            totals[kernel] = launches.run(kernel, a, region, outputs, inputs, earlier_keys=known)[
                "gradient"
            ]
        earlier = totals
        if len(all_regions) > 1:
            pacer.finish([found[-1], *totals.values()], scores["p_scratch"], room)
    return [concatenated(found, 1), *earlier.values()]
