"""Time launch configs and MLX's own kernels on this device, and keep the fastest of each."""

import argparse
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import mlx.core as mx

import mlx_ops
from mlx_ops.families import FAMILIES, oracle
from mlx_ops.families.trial import Trial
from mlx_ops.measure import parallel, timing
from mlx_ops.measure.tables import markdown
from mlx_ops.runtime import tuned, tuning_file
from mlx_ops.runtime.backends import context_of
from mlx_ops.tuner.search import Deadlines, Finding, search

Timed = frozenset[tuple[str, str]]  # pairs of a kernel's key and a bucket


_RESUME = "Run the same command again to go on with the rest."

# Each step: its title, whether it compares with MLX, and the shares of the time limit by which it
# stops compiling and stops timing.
_STEPS = (
    ("Timing launch configs", False, 0.45, 0.65),
    ("Timing MLX's own kernels", True, 0.8, 0.92),
)


def selected(texts: Sequence[str]) -> list[Trial]:
    """The trials of the kernels whose keys have one of `texts`."""
    trials = (trial for family in FAMILIES for trial in family.trials(mlx_ops.backend()))
    return [trial for trial in trials if any(text in trial.key for text in texts)]


def _pending(texts: Sequence[str], timed: Timed, routes: bool) -> list[Trial]:
    return [
        trial
        for trial in selected(texts)
        if isinstance(trial.tunable, tuned.Route) == routes
        and (trial.key, trial.bucket) not in timed
    ]


def _resume(trials: list[Trial]) -> Timed:
    """The trials that an unfinished run has timed. After a finished one, all are timed again."""
    context, entries = context_of(None), tuning_file.stored(mx.default_device().type)
    timed = frozenset(
        (trial.key, trial.bucket)
        for trial in trials
        if (entry := trial.tunable.entry(entries, context.backend, trial.dtype))
        and trial.bucket in entry.timed
    )
    if len(timed) < len(trials):
        return timed
    for trial in {trial.key: trial for trial in trials}.values():
        trial.tunable.edit(context, trial.dtype, lambda entry: entry.timed.clear())
    return frozenset()


def tune(texts: Sequence[str], seconds: float, jobs: int) -> list[Finding | None]:
    """Tune the kernels whose keys have one of `texts`."""
    start, findings, trials = time.time(), [], selected(texts)
    if timed := _resume(trials):
        print(f"Resuming: {len(timed)} of {len(trials)} buckets are already timed.")
    for title, routes, *shares in _STEPS:
        print(title, flush=True)
        deadlines = Deadlines(*(start + share * seconds for share in shares))
        findings += search(partial(_pending, texts, timed, routes), deadlines, jobs)
    return findings


def table(findings: list[Finding]) -> str:
    """A line for each kernel, with the maps together."""
    groups = defaultdict(list)
    for finding in findings:
        op, dtype = finding.key.split(", ")
        groups[f"each map, {dtype}" if op in oracle.MAPS else finding.key].append(finding)
    rows = []
    for name, group in sorted(groups.items()):
        gains = [each.before / each.after for each in group]
        over = [each.builtin / each.after for each in group if each.builtin is not None]
        rows.append(
            [
                name,
                str(len(group)),
                str(sum(each.choice is not None for each in group)),
                f"{statistics.geometric_mean(gains):.2f}x",
                f"{max(gains):.2f}x",
                str(sum(each.choice == tuned.BUILTIN for each in group)) if over else "",
                f"{min(over):.2f}x" if over else "",
            ]
        )
    titles = ["Kernel", "Buckets", "Changed", "Mean gain", "Best gain"]
    return markdown([*titles, "MLX's taken", "Least over MLX"], rows)


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m mlx_ops tune", description=__doc__)
    parser.add_argument(
        "-k", metavar="TEXT", action="append", help="only kernels whose name has TEXT"
    )
    parser.add_argument("--minutes", type=float, default=5.0, help="stop after about this long")
    parser.add_argument(
        "--jobs", type=int, default=parallel.default_jobs(), help="processes that compile and check"
    )
    options = parser.parse_args(arguments)
    texts = options.k or [""]
    if options.jobs < 1 or not options.minutes > 0:
        parser.error("--jobs and --minutes must be positive")
    if mlx_ops.backend() == "reference":
        parser.error("there are no kernels to tune on the reference backend")
    path = tuning_file.path(mx.default_device().type)
    try:
        tuning_file.update(mx.default_device().type, lambda _: None)
    except OSError as error:
        print(f"[tune] cannot write to {path.parent}: {error.strerror}.", file=sys.stderr)
        return 1
    except tuning_file.NewerFormatError as error:
        print(
            f"[tune] {path} {error}, so it is left alone. Upgrade, or delete it.", file=sys.stderr
        )
        return 1
    if not selected(texts):
        parser.error(f"no kernel has any of {texts} in its name")

    try:
        findings = tune(texts, 60 * options.minutes, options.jobs)
    except KeyboardInterrupt:
        print(f"\nInterrupted. What was timed is saved in {path}. {_RESUME}", file=sys.stderr)
        return 130
    timed = list(filter(None, findings))
    print("\n" + ", ".join(f"{key}: {value}" for key, value in timing.environment().items()) + "\n")
    print(table(timed))
    for finding in timed:
        for failure in finding.failures:
            print(f"Left out of {finding.key}, bucket {finding.bucket}: {failure}")
    if untimed := len(findings) - len(timed):
        print(f"\nTime ran out for {untimed} of {len(findings)} buckets. {_RESUME}")
    print(f"\nSaved to {path}")
    return 0
