"""`Adam` and `AdamW`."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.optimizers
from mlx.utils import tree_map

from mlx_ops.ops.optimizers import definition
from mlx_ops.ops.optimizers.update import update
from mlx_ops.runtime.backends import KERNEL_FLOATS, context_of, verified
from mlx_ops.runtime.launch import Named

Rate = float | Callable[[mx.array], mx.array]


class Adam(mlx.optimizers.Adam):
    """MLX's Adam, with float32 arithmetic and one kernel for the update of several arrays.

    On float32 weights it gives MLX's results. Half types are rounded stochastically, so updates
    that are too small for them still add up.

    Args:
        learning_rate: A number, or a schedule.
        betas: The decays of the running means of the gradient and of its square.
        eps: Added to the denominator.
        bias_correction: Whether to correct the means for their start at zero.
        state_bits: 32 or 8, for moments of that size. By default they are as large as the weights.

    Example:
        >>> optimizer = mlx_ops.optimizers.Adam(0.25, bias_correction=True)
        >>> optimizer.apply_gradients({"w": mx.array([3.0])}, {"w": mx.array([1.0])})["w"].round(3)
        array([0.75], dtype=float32)
    """

    weight_decay = 0.0

    def __init__(
        self,
        learning_rate: Rate,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        bias_correction: bool = False,
        *,
        state_bits: int | None = None,
    ) -> None:
        if state_bits not in (None, 8, 32):
            name = type(self).__name__
            raise ValueError(f"[{name}] state_bits must be 8, 32 or None, got {state_bits!r}.")
        mlx.optimizers.Adam.__init__(self, learning_rate, [*betas], eps, bias_correction)
        self.state_bits = state_bits

    def init_single(self, parameter: mx.array, state: dict[str, Any]) -> None:
        state.update(definition.new_state(parameter, self.state_bits))

    def _rates(self) -> mx.array:
        """The step size, the correction of `sqrt(v)`, the weights' decay factor, and padding."""
        rate, (beta1, beta2), one = self.learning_rate.astype(mx.float32), self.betas, mx.array(1.0)
        step_size, correction = rate, one
        if self.bias_correction:
            step_size, correction = rate / (1 - beta1**self.step), mx.rsqrt(1 - beta2**self.step)
        return mx.stack([step_size, correction, 1 - rate * self.weight_decay, one])

    def _arrays(self, gradient: mx.array, weight: mx.array, state: Named) -> Named:
        """The arrays of one parameter. A state that was loaded keeps the size of its moments."""
        name = type(self).__name__
        if weight.dtype not in KERNEL_FLOATS:
            raise TypeError(
                f"[{name}] weights must be floats of 16 or 32 bits, got {weight.dtype}."
            )
        for what, array in (("gradient", gradient), ("state", state["m"]), ("state", state["v"])):
            if array.shape != weight.shape:
                raise ValueError(
                    f"[{name}] a {what} of shape {array.shape} does not match its weight of shape "
                    f"{weight.shape}."
                )
        own = {key: state[key] for key in ("m", "v", "scales") if key in state}
        if own["m"].dtype == mx.float16:  # MLX's optimizer saved it, and `v` needs more range.
            own = {key: array.astype(mx.bfloat16) for key, array in own.items()}
        return {"weight": weight, "gradient": gradient} | own

    @verified
    def _update(self, given: list[tuple[mx.array, mx.array, Named]]) -> list[mx.array]:
        """The new weights, from each one's gradient, value and state. The states are changed."""
        constants = definition.Constants(*map(float, (*self.betas, self.eps)))
        parameters = [self._arrays(*each) for each in given]
        found = update(context_of(None), parameters, self._rates(), self.step, constants)
        weights = [each.pop("weight") for each in found]
        for (*_, state), new in zip(given, found, strict=True):
            state.update(new)
        return weights

    def apply_single(self, gradient: mx.array, parameter: mx.array, state: Named) -> mx.array:
        return self._update([(gradient, parameter, state)])[0]

    def apply_gradients(self, gradients: Any, parameters: Any) -> Any:
        """As in MLX, but all arrays are updated together."""
        if not self._initialized:
            self.init(tree_map(lambda _, weight: weight, gradients, parameters))
        for name, schedule in self._schedulers.items():
            self.state[name] = schedule(self.step)
        self.state["step"] = self.step + 1
        given: list[Any] = []
        tree_map(lambda *each: given.append(each), gradients, parameters, self.state)
        weights = iter(self._update(given))
        return tree_map(lambda _: next(weights), gradients)


class AdamW(Adam, mlx.optimizers.AdamW):
    """`Adam`, with the weight decay of MLX's AdamW.

    Args:
        learning_rate: As in `Adam`.
        betas: As in `Adam`.
        eps: As in `Adam`.
        weight_decay: Each step first multiplies the weights by `1 - learning_rate * weight_decay`.
        bias_correction: As in `Adam`.
        state_bits: As in `Adam`.

    Example:
        >>> optimizer = mlx_ops.optimizers.AdamW(0.5, weight_decay=0.5)
        >>> optimizer.apply_gradients({"w": mx.array([0.0])}, {"w": mx.array([1.0])})["w"]
        array([0.75], dtype=float32)
    """

    def __init__(
        self,
        learning_rate: Rate,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        bias_correction: bool = False,
        *,
        state_bits: int | None = None,
    ) -> None:
        super().__init__(learning_rate, betas, eps, bias_correction, state_bits=state_bits)
        self.weight_decay = weight_decay
