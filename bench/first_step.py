"""Time the first LoRA step of a process on CUDA, with no compiled kernel on disk and then again."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import mlx.core as mx

from mlx_ops.measure.tables import markdown

MODEL = "Qwen 3 1.7B"


def seconds(patched: bool) -> float:
    from bench import models, shapes  # They need mlx-lm, which writing the docs does not.

    shape = shapes.SHAPES[MODEL]
    tokens = mx.random.randint(0, shape.vocabulary, (shape.batch[0], shape.batch[1] + 1))
    step = models.steps(shape)[0 if patched else 1]
    mx.eval(tokens)
    start = time.perf_counter()
    mx.eval(models.train(step, tokens))
    return round(time.perf_counter() - start, 1)


def _in_two_processes(patched: bool) -> list[float]:
    """They share caches that start empty: MLX's, which holds our kernels too, and the driver's."""
    code = f"from bench.first_step import seconds; print(seconds({patched}))"
    with tempfile.TemporaryDirectory() as folder:
        caches = {"MLX_PTX_CACHE_DIR": f"{folder}/mlx", "CUDA_CACHE_PATH": f"{folder}/driver"}
        run = partial(
            subprocess.check_output, [sys.executable, "-c", code], env=os.environ | caches
        )
        return [float(run()) for _ in range(2)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.first_step", description=__doc__)
    parser.parse_args()
    if not mx.cuda.is_available():
        parser.error("it needs an NVIDIA GPU")
    with ThreadPoolExecutor() as pool:  # Compiling takes one core, so the two run side by side.
        ours, stock = pool.map(_in_two_processes, (True, False))
    rows = zip(("With empty caches", "The next process"), ours, stock, strict=True)
    print(markdown(["The first step", "Ours, s", "Stock, s"], [[*map(str, row)] for row in rows]))


if __name__ == "__main__":
    main()
