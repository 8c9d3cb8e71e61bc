"""The update of a LoRA layer."""

from mlx_ops.ops.lora.launch_configs import TUNABLES
from mlx_ops.testing.families.family import Family
from mlx_ops.testing.families.lora import benchmarks, checks, trials

FAMILY = Family(
    name="lora",
    checks=checks.checks,
    examples=checks.EXAMPLES,
    awkward_calls=checks.awkward_calls,
    tunables=list(TUNABLES.values()),
    trials=trials.trials,
    benchmarks=benchmarks.cases,
)
