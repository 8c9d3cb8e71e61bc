"""One rank of test_cross_entropy's split vocabulary. Saves its results for the test."""

import sys
from functools import partial

import mlx.core as mx

import mlx_ops
from mlx_ops.runtime import backends
from mlx_ops.testing.emulator import Emulator
from tests.helpers import normal, pull
from tests.ops.losses.test_cross_entropy import CHOICES, labels


def main(backend, cache, folder):
    mx.set_default_device(mx.gpu if backend == "gpu" else mx.cpu)
    if backend == "emulator":
        mx.fast.metal_kernel = Emulator(cache).metal_kernel
        backends._device_backend = lambda device: "metal"
    group = mx.distributed.init(strict=True, backend="ring")
    mine = slice(group.rank() * 35, (group.rank() + 1) * 35)
    saved = {
        "logits": normal((8, 70)) + mx.linspace(0, 9, 70),
        "indices": labels((8,), 70),
        "probabilities": mx.softmax(normal((8, 70), seed=1), -1),
    }
    cases = [
        ("indices", saved["indices"], CHOICES),
        ("probabilities", saved["probabilities"][:, mine], {"softcap": 4.0}),
    ]
    for kind, targets, options in cases:
        saved[f"{kind} loss"], saved[f"{kind} gradient"] = pull(
            lambda x, t=targets, o=options: mlx_ops.cross_entropy(x, t, group=group, **o),
            [saved["logits"][:, mine]],
            mx.arange(8.0),
        )
        mx.eval(saved)
    saved |= {"hidden": normal((8, 4), std=1.0), "head": normal((70, 4), std=1.0)}
    for training in (False, True):
        op = partial(mlx_ops.linear_cross_entropy, reduction="sum", training=training, group=group)
        loss, gradients = mx.value_and_grad(op, (0, 1))(
            saved["hidden"], saved["head"][mine], saved["indices"]
        )
        saved |= {f"{training} {i}": array for i, array in enumerate((loss, *gradients))}
        mx.eval(saved)
    pairs = mx.stack([saved["indices"], 69 - saved["indices"]], -1)
    saved["logprobs"], saved["entropy"] = mlx_ops.linear_logprobs(
        saved["hidden"], saved["head"][mine], pairs, return_entropy=True, group=group
    )
    mx.savez(f"{folder}/{group.rank()}.npz", **saved)


if __name__ == "__main__":
    main(*sys.argv[1:])
