"""One record for each family of ops. The tests, the self-check, the tuner and the benchmarks all
iterate over `FAMILIES`."""

from mlx_ops.families import (
    attention,
    elementwise,
    experts,
    fused,
    linear_losses,
    lora,
    losses,
    optimizers,
    quantized,
    recurrent,
    softmax,
)

FAMILIES = tuple(
    module.FAMILY
    for module in (
        softmax,
        attention,
        losses,
        linear_losses,
        elementwise,
        fused,
        lora,
        quantized,
        experts,
        recurrent,
        optimizers,
    )
)
