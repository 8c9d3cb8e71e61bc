"""The benchmark cases of a layer of experts, with its backward pass."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops.families.benchmark import BF16, Case, length_cut, normals
from mlx_ops.families.experts import layers
from mlx_ops.families.experts.checks import ADAPTERS
from mlx_ops.families.experts.layers import Sizes
from mlx_ops.ops.matmul.weight import Quantization

SMALL, LARGE = Sizes(128, 8, 2048, 768), Sizes(32, 4, 2880, 2880)
FOUR_BITS = Quantization(64, 4, "affine")


class Setting(NamedTuple):
    """A layer and its input. The skew is the spread of the logarithms of the experts' loads."""

    sizes: Sizes
    tokens: int
    skew: float = 0.0
    quantization: Quantization | None = None
    rank: int = 0

    def fitted(self) -> "Setting":
        cut, (count, choices, width, hidden) = length_cut(), self.sizes
        features = (max(size // cut // 64, 1) * 64 for size in (width, hidden))
        sizes = Sizes(max(count // cut, choices), choices, *features)
        return self._replace(sizes=sizes, tokens=self.tokens // cut)

    @property
    def dtype(self) -> mx.Dtype:
        """On a CPU, MLX has a product for dense experts only in float32."""
        return BF16 if mx.default_device().type == mx.gpu else mx.float32

    def projections(self) -> Any:
        return layers.random_projections(self.sizes, self.dtype, self.quantization, self.rank)

    def inputs(self) -> list[Any]:
        mx.random.seed(0)
        g, x = normals(self.dtype, *[(self.tokens, self.sizes.width)] * 2, std=1.0)
        indices = layers.random_choices(self.tokens, self.sizes, self.skew)
        scores = mx.softmax(mx.random.normal(indices.shape), -1).astype(self.dtype)
        return [g, x, indices, scores, [each.arrays for each in self.projections()]]

    def step(self, layer: Callable[..., mx.array]) -> Callable[..., Any]:
        run = layers.with_gradients(layer, self.projections(), ADAPTERS)
        return mx.compile(lambda *inputs: list(run(*inputs).values()))


SETTINGS = {
    f"{name}, {tokens:,} tokens": setting._replace(tokens=tokens)
    for name, setting in {
        "128 experts": Setting(SMALL, 0),
        "128 experts, skewed": Setting(SMALL, 0, skew=1.0),
        "32 large experts": Setting(LARGE, 0),
        "128 experts, LoRA": Setting(SMALL, 0, rank=8),
        "128 experts, 4 bits": Setting(SMALL, 0, quantization=FOUR_BITS),
    }.items()
    for tokens in (2048, 8192)
}


def cases() -> Iterator[Case]:
    for name, full in SETTINGS.items():
        setting = full.fitted()
        # On CUDA, MLX cannot launch its quantized product for this many rows.
        fails = full.quantization is not None and full.tokens > 2048
        yield Case(
            "experts",
            name,
            (setting.tokens, setting.sizes.width),
            setting.dtype,
            setting.inputs,
            setting.step(layers.ours),
            None if fails else setting.step(layers.builtin),
            batch=4,
            memory=True,
            exclusive=True,
        )
