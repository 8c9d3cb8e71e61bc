"""Check and time one of our ops beside MLX's own, at your shapes."""

import argparse
import json
import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from matplotlib.backend_bases import FigureCanvasBase
from tqdm import tqdm

import mlx_ops
from mlx_ops.families import stock
from mlx_ops.families.benchmark import normals
from mlx_ops.families.oracle import MAPS
from mlx_ops.measure import plot, timing
from mlx_ops.measure.compare import Comparison, compare
from mlx_ops.runtime.backends import KERNEL_FLOATS
from mlx_ops.runtime.launch import Arrays, Shape

_TYPES = {timing.type_name(dtype): dtype for dtype in KERNEL_FLOATS}
_CAP = 30.0


def _scores(shape: Shape, dtype: mx.Dtype, count: int = 1) -> Arrays:
    return normals(dtype, *[shape] * count)


def _in_every_domain(shape: Shape, dtype: mx.Dtype, start: float = 0.0) -> Arrays:
    return [mx.random.uniform(start + 0.1, start + 0.9, shape).astype(dtype)]


def _with_targets(shape: Shape, dtype: mx.Dtype) -> Arrays:
    return [*normals(dtype, shape), mx.random.randint(0, shape[-1], shape[:-1])]


def _attention(function: Callable[..., mx.array], *arrays: mx.array) -> mx.array:
    return function(*arrays, scale=arrays[0].shape[-1] ** -0.5, mask="causal")


class Pair(NamedTuple):
    """Our op, the same in stock MLX, and a maker of their inputs."""

    ours: Callable[..., Any]
    stock: Callable[..., Any]
    inputs: Callable[[Shape, mx.Dtype], Arrays] = _scores
    shape: Shape = (1024, 4096)


PAIRS = {
    "softmax": Pair(partial(mlx_ops.softmax, axis=-1), stock.softmax),
    "log_softmax": Pair(mlx_ops.log_softmax, nn.log_softmax),
    "logsumexp": Pair(partial(mlx_ops.logsumexp, axis=-1), partial(mx.logsumexp, axis=-1)),
    "softcap": Pair(partial(mlx_ops.softcap, cap=_CAP), partial(stock.softcap, cap=_CAP)),
    "cross_entropy": Pair(mlx_ops.cross_entropy, stock.cross_entropy, _with_targets),
    "entropy": Pair(mlx_ops.entropy, stock.entropy),
    "swiglu": Pair(mlx_ops.swiglu, stock.swiglu, partial(_scores, count=2)),
    "geglu": Pair(mlx_ops.geglu, stock.geglu, partial(_scores, count=2)),
    "attention": Pair(
        partial(_attention, mlx_ops.attention),
        partial(_attention, mx.fast.scaled_dot_product_attention),
        lambda shape, dtype: normals(dtype, shape, shape, shape, std=1.0),
        (1, 8, 512, 64),
    ),
    **{
        name: Pair(
            getattr(mlx_ops, name),
            stock.unary(name),
            partial(_in_every_domain, start=name == "arccosh"),
        )
        for name in MAPS
    },
}


def _shape(text: str) -> Shape:
    if not re.fullmatch(r"0*[1-9]\d{0,8}([x,]0*[1-9]\d{0,8})*", text.lower()):
        raise argparse.ArgumentTypeError(
            f"a shape is positive sizes, as in 1024x4096, got {text!r}"
        )
    return tuple(map(int, re.findall(r"\d+", text)))


def _picture(text: str) -> Path:
    formats, path = FigureCanvasBase.get_supported_filetypes(), Path(text)
    if path.suffix[1:].lower() not in formats or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(
            f"{text} is no .png, .svg or .pdf file in a folder that exists"
        )
    return path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m mlx_ops bench", description=__doc__)
    parser.add_argument("op", choices=PAIRS, metavar="OP", help=f"one of {', '.join(PAIRS)}")
    several: Any = {"nargs": "+", "action": "extend"}
    parser.add_argument(
        "--shape", type=_shape, **several, help="as in 1024x4096; rows are the last axis"
    )
    parser.add_argument("--dtype", choices=_TYPES, **several, help="the default is bfloat16")
    parser.add_argument("--grad", action="store_true", help="include the backward pass")
    parser.add_argument(
        "--plot",
        nargs="?",
        const="bench.png",
        type=_picture,
        metavar="FILE",
        help="by default bench.png",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    return parser


def _record(shape: Shape, dtype: str, found: Comparison) -> dict[str, Any]:
    sides = {name: side._asdict() for name, side in vars(found).items()}
    for side in sides.values():  # JSON has no infinity.
        side["error"] = side["error"] if math.isfinite(side["error"]) else None
    return {"shape": shape, "dtype": dtype, **sides, "speedup": found.speedup}


def main(arguments: Sequence[str]) -> int:
    options = (parser := _parser()).parse_args(arguments)
    pair, environment = PAIRS[options.op], timing.environment()
    cases = [*product(options.shape or [pair.shape], options.dtype or ["bfloat16"])]
    if options.op == "attention" and any(len(shape) != 4 for shape, _ in cases):
        parser.error("a shape for attention is BATCHxHEADSxTOKENSxFEATURES")
    say = (lambda _: None) if options.json else tqdm.write
    say(", ".join(f"{key}: {value}" for key, value in environment.items()))
    if mlx_ops.backend() == "reference":
        say(
            "No kernel runs on this backend: it is plain MLX, built for accuracy and not for speed."
        )
    title, found, records = options.op + " with its backward pass" * options.grad, {}, []
    for shape, dtype in tqdm(cases, leave=False):
        mx.random.seed(0)
        name = f"{'x'.join(map(str, shape))}, {dtype}"
        found[name] = compare(
            pair.ours, pair.stock, *pair.inputs(shape, _TYPES[dtype]), grad=options.grad
        )
        records.append(_record(shape, dtype, found[name]))
        say(f"\n{title}, {name}: {found[name].speedup:.2f}x\n{found[name].table('mlx_ops', 'MLX')}")
    if options.json:
        record = {"op": options.op, "grad": options.grad, "environment": environment}
        print(json.dumps(record | {"results": records}, indent=1))
    if options.plot:
        sides = "mlx_ops", "MLX", "MLX, compiled"
        plot.save(options.plot, f"{title}, on {environment['device']}", sides, found)
        say(f"\nThe plot is in {options.plot}.")
    return 0
