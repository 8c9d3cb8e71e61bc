"""Results as Markdown tables."""

from collections.abc import Callable, Sequence
from typing import Any

from mlx_ops.measure.tables import markdown

Result = dict[str, Any]
_MIN_NOISE = 0.03  # Runs differ by at least this much, however alike the rounds of one are.


def speedup(result: Result) -> float:
    return float(result["stock_us"] / result["ours_us"])


def speedup_text(result: Result) -> str:
    """The speed-up, to the digits that its noise allows."""
    ratio = speedup(result)
    error = ratio * max(result.get("noise", 0), _MIN_NOISE)
    return f"{ratio:.{(error < 0.5) + (error < 0.05)}f}"


def faster_peer(result: Result) -> str:
    """The other framework that is the most ahead of us, with its lead, or nothing."""
    leads = {}
    for name, value in result.get("rivals", {}).items():
        if name.endswith(", µs") or ("flops" in result and not name.endswith(", MiB")):
            leads[name.removesuffix(", µs")] = result["ours_us"] / value
        elif not name.endswith(", MiB"):
            leads[name] = value / share(result)
    best = max(leads, key=leads.__getitem__, default="")
    return f"{best}, by {leads[best] - 1:.0%}" if best and leads[best] > 1 + _MIN_NOISE else ""


def share(result: Result) -> float:
    return float(result["copy_us"] / result["ours_us"])


def shape(result: Result) -> str:
    return " x ".join(map(str, result["shape"]))


def _amount(value: float) -> str:
    return f"{value:.1f}" if value < 100 else f"{value:,.0f}"


def _time(result: Result, microseconds: float) -> str:
    """With the TFLOP/s in brackets, where those are the limit."""
    rate = f" ({result['flops'] / microseconds / 1e6:.0f})" if "flops" in result else ""
    return _amount(microseconds) + rate


def _rival(result: Result, name: str) -> str:
    """An amount if its name has a unit. Else its time or, without FLOPs, its share of its copy."""
    if (value := result.get("rivals", {}).get(name)) is None:
        return ""
    if name.endswith((", µs", ", MiB")):
        return _amount(value)
    return _time(result, value) if "flops" in result else f"{value:.0%}"


# A heading, the key that a result needs for it, and its cell.
_COLUMNS: list[tuple[str, str, Callable[[Result], str]]] = [
    ("Case", "name", lambda r: r["name"]),
    ("Shape", "shape", shape),
    ("Type", "dtype", lambda r: r["dtype"]),
    ("Ours, µs", "ours_us", lambda r: _time(r, r["ours_us"])),
    ("Our kernel, µs", "kernel_us", lambda r: _time(r, r["kernel_us"])),
    ("Stock, µs", "stock_us", lambda r: _time(r, r["stock_us"])),
    ("Checkpointed, µs", "checkpointed_us", lambda r: _time(r, r["checkpointed_us"])),
    ("Ours, tokens/s", "tokens", lambda r: _amount(r["tokens"] / r["ours_us"] * 1e6)),
    ("Stock, tokens/s", "tokens", lambda r: _amount(r["tokens"] / r["stock_us"] * 1e6)),
    ("Speed-up", "stock_us", speedup_text),
    ("Of the limit", "copy_us", lambda r: f"{share(r):.0%}"),
    ("Ours, MiB", "ours_mib", lambda r: _amount(r["ours_mib"])),
    ("Our kernel, MiB", "kernel_mib", lambda r: _amount(r["kernel_mib"])),
    ("Stock, MiB", "stock_mib", lambda r: _amount(r["stock_mib"])),
    ("Checkpointed, MiB", "checkpointed_mib", lambda r: _amount(r["checkpointed_mib"])),
]


def table(results: Sequence[Result]) -> str:
    columns = [column for column in _COLUMNS if any(column[1] in result for result in results)]
    rivals = list(dict.fromkeys(name for result in results for name in result.get("rivals", ())))
    notes: dict[str, Callable[[Result], str]] = {}
    if any(map(faster_peer, results)):
        notes["Faster peer"] = faster_peer
    if len({result.get("commit") for result in results}) > 1:
        notes["Commit"] = lambda result: result["commit"]
    rows = [
        [cell(result) if key in result else "" for _, key, cell in columns]
        + [_rival(result, name) for name in rivals]
        + [note(result) for note in notes.values()]
        for result in results
    ]
    left = sum(key in ("name", "shape", "dtype") for _, key, _ in columns)
    return markdown([*(heading for heading, _, _ in columns), *rivals, *notes], rows, left)
