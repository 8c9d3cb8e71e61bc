"""Tries an assumption about MLX once in a process."""

import warnings
from collections.abc import Callable
from functools import cache, wraps

from mlx_ops.runtime.backends import MLX_VERSION


def assumption(consequence: str) -> Callable[[Callable[[], bool]], Callable[[], bool]]:
    """Make a test of MLX run only once, and warn of the `consequence` if it fails or raises."""

    def decorate(test: Callable[[], bool]) -> Callable[[], bool]:
        @cache
        @wraps(test)
        def holds() -> bool:
            try:
                found, cause = test(), ""
            except Exception as error:
                found, cause = False, f" ({type(error).__name__}: {error})"
            if not found:
                warnings.warn(
                    f"[mlx_ops] MLX {MLX_VERSION} works differently from the releases that we "
                    f"know{cause}, so {consequence}. Results are not affected.",
                    stacklevel=1,
                )
            return found

        return holds

    return decorate
