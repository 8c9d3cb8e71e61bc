"""Time launch configs and MLX's own kernels on this device, and keep the fastest of each."""

import argparse
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import mlx.core as mx

import mlx_ops
from mlx_ops.runtime import tuned
from mlx_ops.testing import measure, oracle, parallel
from mlx_ops.tuner import trials
from mlx_ops.tuner.search import Deadlines, Finding, search

_ROW = "| {:<34} | {:>7} | {:>7} | {:>9} | {:>9} | {:>11} | {:>14} |"

# Each step, and the shares of the time by which it stops compiling and stops timing.
_STEPS = (
    ("Timing launch configs", trials.launch_families, 0.4, 0.55),
    ("Timing MLX's own kernels", trials.builtin_families, 0.78, 0.92),
)


def tune(
    texts: Sequence[str], seconds: float, jobs: int
) -> tuple[tuned.Choices, list[Finding | None]]:
    """The choices for the families whose names have one of `texts`, over those already stored."""
    start, findings = time.time(), []
    stored = tuned.stored(mx.default_device().type)
    choices: dict[str, dict[str, Any]] = {
        name: dict(family) for name, family in stored.items() if not any(t in name for t in texts)
    }
    for title, families, *shares in _STEPS:
        print(title, flush=True)
        deadlines = Deadlines(*(start + share * seconds for share in shares))
        findings += (found := search(partial(families, texts), choices, deadlines, jobs))
        for finding in found:
            if finding is not None and finding.choice is not None:
                choices.setdefault(finding.family, {})[finding.shape] = finding.choice
    return choices, findings


def table(findings: list[Finding]) -> Iterator[str]:
    """A line for each family, with the maps together."""
    groups = defaultdict(list)
    for finding in findings:
        op, dtype = finding.family.split(", ")
        groups[f"each map, {dtype}" if op in oracle.MAPS else finding.family].append(finding)
    yield _ROW.format(
        "Family", "Classes", "Changed", "Mean gain", "Best gain", "MLX's taken", "Least over MLX"
    )
    yield _ROW.format("---", *["---:"] * 6)
    for name, group in sorted(groups.items()):
        gains = [each.before / each.after for each in group]
        over = [each.builtin / each.after for each in group if each.builtin is not None]
        yield _ROW.format(
            name,
            len(group),
            sum(each.choice is not None for each in group),
            f"{statistics.geometric_mean(gains):.2f}x",
            f"{max(gains):.2f}x",
            sum(each.choice == tuned.BUILTIN for each in group) if over else "",
            f"{min(over):.2f}x" if over else "",
        )


def _check_writable() -> None:
    tuned.folder().mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=tuned.folder()).close()


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m mlx_ops tune", description=__doc__)
    parser.add_argument(
        "-k", metavar="TEXT", action="append", help="only families whose name has TEXT"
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
    try:
        _check_writable()
    except OSError as error:
        print(f"[tune] cannot write to {tuned.folder()}: {error.strerror}.", file=sys.stderr)
        return 1
    if not any(families(texts) for _, families, *_ in _STEPS):
        parser.error(f"no family has any of {texts} in its name")

    choices, findings = tune(texts, 60 * options.minutes, options.jobs)
    path, timed = tuned.save(mx.default_device().type, choices), list(filter(None, findings))
    print(
        "\n" + ", ".join(f"{key}: {value}" for key, value in measure.environment().items()) + "\n"
    )
    print(*table(timed), sep="\n")
    for finding in timed:
        for failure in finding.failures:
            print(f"Left out of {finding.family}, class {finding.shape}: {failure}")
    if untimed := len(findings) - len(timed):
        print(
            f"\nTime ran out for {untimed} of {len(findings)} classes, which keep their defaults."
        )
    print(f"\nSaved to {path}")
    return 0
