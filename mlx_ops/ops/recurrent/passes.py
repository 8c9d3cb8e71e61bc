"""Launches the kernels of the recurrence, which are in `kernels/recurrent/`."""

from typing import Literal

import mlx.core as mx

from mlx_ops.ops.recurrent import launch_configs as configs
from mlx_ops.ops.recurrent.launch_configs import CHUNK_TOKENS, SLICE, Layout, tile_words
from mlx_ops.runtime import launch, matrix
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import Arrays, Named, Outputs, Shape, ceil_div, settings_of
from mlx_ops.runtime.passes import after, apply, contiguous
from mlx_ops.runtime.program import TYPE_NAMES, Kernel, struct

MIN_BETA = 2.0**-30  # In the backward pass, a smaller beta counts as this.

_SYSTEM_WORDS, _DECAYS_WORDS = CHUNK_TOKENS * (CHUNK_TOKENS + 8), 5 * CHUNK_TOKENS
_STRIDED = ("q", "k", "v", "cotangent")
_OPTIONAL = ("real", "inverse", "k_to_end", "initial", "states")
_SQUARE = CHUNK_TOKENS, CHUNK_TOKENS

# The threadgroups that are meant to share a core, if their inputs are staged.
_RESIDENT = {"prepare": 4, "gradients": 2, "store_value_products": 2}

Mode = Literal["forward", "states", "backward"]
Constants = tuple[tuple[str, int], ...]
_Outputs = dict[str, tuple[Shape, mx.Dtype]]


def _kernel(
    function: str,
    name: str,
    layout: Layout,
    dtype: mx.Dtype,
    names: tuple[str, ...],
    more: Constants,
) -> Kernel:
    sizes = {"ROWS": layout.rows, "THREADS": layout.threads, "STAGES": layout.stages}
    memory = "" if function == "channel_gradients" else ", memory"
    return Kernel(
        f"recurrent_{name}",
        (*layout.includes, f"recurrent/{'walk' if function == 'walk' else 'channels'}.h"),
        struct("Config", {"T": TYPE_NAMES[dtype]}, sizes | dict(more)),
        f"ops::{function}<ops::Config>(args, place{memory});\n",
        strides=tuple(each for each in _STRIDED if each in names),
        optional=_OPTIONAL,
        memory_words=layout.words,
        threads=layout.all_threads,
        resident_groups=_RESIDENT.get(function, 1) if layout.is_staged else 1,
    )


def _as_bits(real: mx.array) -> mx.array:
    """Two 32-bit words for each chunk."""
    padded = mx.pad(real, [(0, 0), (0, -real.shape[1] % CHUNK_TOKENS)]).astype(mx.uint32)
    words = (padded.reshape(-1, 32) << mx.arange(32, dtype=mx.uint32)).sum(1)
    return mx.pad(words, (0, max(launch.SMALLEST_WORDS - words.size, 0)))


class Passes:
    """Runs on the arrays that `scan.scan` describes, in bfloat16 or float32.

    The head sizes must be multiples of 8, and the stream must be the default one.
    """

    def __init__(self, context: Context, a: Named, delta: bool, min_beta: float = 0.0) -> None:
        self._context, self._delta, self._dtype = context, delta, a["q"].dtype
        units = matrix.units_for(context.backend, self._dtype)
        assert units is not None
        self._units, self._by_channel = units, a["gamma"].ndim == 4
        self._a = {name: x if name in _STRIDED else contiguous(x) for name, x in a.items()}
        self._real = {"real": apply(_as_bits, a["real"])} if "real" in a else {}
        batch, length, heads, value_size = a["v"].shape
        key_heads, key_size = a["k"].shape[2:]
        self._key_width = matrix.padded_width(key_size)
        self._chunks = batch, ceil_div(length, CHUNK_TOKENS), heads
        self._tokens, self._state = (batch, length, heads), (value_size, key_size)
        self._settings: dict[str, float] = {
            **dict(zip(("batch", "chunks", "heads"), self._chunks, strict=True)),
            "length": length,
            "group": heads // key_heads,
            "key_size": key_size,
            "value_size": value_size,
            "min_beta": min_beta,
        }

    def _given(self, *names: str) -> Named:
        return {name: self._a[name] for name in names}

    def _run(
        self,
        names: tuple[str, str],
        layout: Layout,
        groups: int,
        inputs: Named,
        outputs: Outputs,
        constants: dict[str, int],
        **settings: float,
    ) -> Named:
        """`names` are those of the kernel's function, and of the kernel."""
        more = tuple(constants.items())
        kernel = cached(_kernel, *names, layout, self._dtype, tuple(inputs), more)
        grid = launch.linear_grid(groups, layout.all_threads)
        values = settings_of(**self._settings | settings)
        return launch.launch(self._context, kernel, inputs | self._real, outputs, grid, values)

    @property
    def _chunk_count(self) -> int:
        return self._chunks[0] * self._chunks[1] * self._chunks[2]

    def _prepared(self) -> Named:
        """All that a walk reads of a chunk, but its values."""
        square, tiles = ((*self._chunks, *_SQUARE), self._dtype), 2 * tile_words(self._key_width)
        outputs: _Outputs = dict.fromkeys(("scores", "inverse")[: 1 + self._delta], square)
        floats = self._key_width if self._by_channel else 3 * CHUNK_TOKENS
        outputs["decays"] = (*self._chunks, floats), mx.float32
        if self._by_channel:
            decayed = (*self._tokens, self._state[1]), self._dtype
            outputs |= dict.fromkeys(("q_from_start", "k_from_start", "k_to_end"), decayed)
            tiles = 0
        words = [
            n + _DECAYS_WORDS
            for n in (max(tiles, _SYSTEM_WORDS + tile_words(CHUNK_TOKENS)), _SYSTEM_WORDS)
        ]
        function = "prepare_channels" if self._by_channel else "prepare"
        found = self._run(
            (function, function),
            configs.for_a_chunk(self._units, *words),
            self._chunk_count,
            self._given("q", "k", "gamma", "beta"),
            outputs,
            {"KEY_WIDTH": self._key_width, "DELTA": self._delta},
        )
        return {name: found.pop(f"{name}_from_start", self._a[name]) for name in "qk"} | found

    def _walk(self, mode: Mode, prepared: Named, v: mx.array, initial: mx.array | None) -> Named:
        (batch, _, heads), keeps, reads = self._chunks, mode != "forward", mode != "states"
        tiles = 1 + reads + self._by_channel, reads + self._delta
        layout = configs.for_a_walk(self._units, self._key_width, tiles, keeps)
        outputs = {
            "out": (v.shape, self._dtype),
            "last": ((batch, heads, *self._state), mx.float32),
        }
        if keeps:
            outputs["states"] = (*self._chunks, *self._state), self._dtype
        constants = {
            "KEY_WIDTH": self._key_width,
            "DELTA": self._delta,
            "CHANNELS": self._by_channel,
        }
        return self._run(
            ("walk", f"walk_{mode}"),
            layout,
            batch * heads * ceil_div(self._state[0], layout.rows),
            prepared | {"v": v} | ({} if initial is None else {"initial": initial}),
            outputs,
            constants | {"KEEPS": keeps, "REVERSE": mode == "backward"},
            group=1 if self._by_channel else self._settings["group"],
        )

    def forward(self) -> Arrays:
        """The output and the final state."""
        found = self._walk("forward", self._prepared(), self._a["v"], self._a.get("initial"))
        return [found["out"], found["last"]]

    def backward(self, cotangent: mx.array, dlast: mx.array) -> Named:
        """The gradients of all arrays, by name. It makes the chunks and their states again."""
        self._a["beta"] = after(self._a["beta"], [cotangent])
        prepared = self._prepared()
        forward = self._walk("states", prepared, self._a["v"], self._a.get("initial"))
        backward = self._walk("backward", prepared, cotangent, contiguous(dlast))
        inputs = {"cotangent": cotangent, "updates": forward["out"], "dv": backward["out"]}
        inputs |= {
            "states": forward["states"],
            "dstates": backward["states"],
            "beta": self._a["beta"],
        }
        found = (self._channel_gradients if self._by_channel else self._head_gradients)(inputs)
        return found | {"v": backward["out"], "initial": backward["last"]}

    @property
    def _slices(self) -> tuple[int, int]:
        return ceil_div(self._state[0], SLICE), ceil_div(self._state[1], SLICE)

    def _head_gradients(self, inputs: Named) -> Named:
        value_slices, key_slices = self._slices
        floats = _DECAYS_WORDS + (3 + CHUNK_TOKENS // self._units.rows) * CHUNK_TOKENS
        staged = (2 + 5 * value_slices) * tile_words(SLICE) + floats
        direct = configs.shared_square_words(self._units, self._dtype) + floats
        outputs = dict.fromkeys(("dq", "dk"), (self._a["k"].shape, self._dtype))
        outputs["dgamma"] = (key_slices, *self._tokens), mx.float32
        found = self._run(
            ("gradients", "gradients"),
            configs.for_a_chunk(self._units, staged, direct),
            self._chunk_count // int(self._settings["group"]) * key_slices,
            inputs | self._given("q", "k", "gamma"),
            outputs | {"dbeta": (self._tokens, mx.float32)},
            {"VALUE_SLICES": value_slices, "DELTA": self._delta},
        )
        return {name[1:]: x for name, x in found.items()} | {
            "gamma": apply(lambda x: x.sum(0), found["dgamma"])
        }

    def _channel_gradients(self, inputs: Named) -> Named:
        (value_slices, key_slices), keys = self._slices, (*self._tokens, self._state[1])
        outputs: _Outputs = dict.fromkeys(("dquery", "dread", "dwrite"), (keys, self._dtype))
        outputs |= dict.fromkeys(("dscores", "dsystem"), ((*self._chunks, *_SQUARE), self._dtype))
        outputs["ddecay"] = (*self._chunks, self._state[1]), mx.float32
        products = self._run(
            ("store_value_products", "value_products"),
            configs.for_a_chunk(self._units, 5 * value_slices * tile_words(SLICE), 0),
            self._chunk_count * key_slices,
            inputs,
            outputs | {"dbeta": (self._tokens, mx.float32)},
            {"VALUE_SLICES": value_slices, "DELTA": True},
        )
        dbeta, layout = products.pop("dbeta"), configs.for_channels(self._units)
        found = self._run(
            ("channel_gradients", "channel_gradients"),
            layout,
            self._chunk_count * ceil_div(self._state[1], layout.threads),
            products | self._given("q", "k", "gamma"),
            dict.fromkeys(("dq", "dk"), (keys, self._dtype)) | {"dgamma": (keys, mx.float32)},
            {},
        )
        if (group := int(self._settings["group"])) > 1:
            for name in ("dq", "dk"):
                found[name] = apply(
                    lambda x: mx.unflatten(x, 2, (-1, group)).astype(mx.float32).sum(3), found[name]
                )
        return {name[1:]: x for name, x in found.items()} | {"beta": dbeta}
