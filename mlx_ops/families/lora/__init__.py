"""The update of a LoRA layer."""

from mlx_ops.families.family import Family
from mlx_ops.families.lora import benchmarks, checks, trials
from mlx_ops.ops.lora.launch_configs import TUNABLES

FAMILY = Family(
    name="lora",
    checks=checks.checks,
    examples=checks.EXAMPLES,
    awkward_calls=checks.awkward_calls,
    tunables=list(TUNABLES.values()),
    trials=trials.trials,
    benchmarks=benchmarks.cases,
)
