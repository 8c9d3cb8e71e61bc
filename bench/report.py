"""Write the figures of `docs/data/` into the docs, and draw their chart."""

import json
import re
import statistics
from pathlib import Path

from matplotlib.figure import Figure

from bench import accuracy, tables
from bench.tables import Result, share, speedup
from mlx_ops.families.attention.variant_benchmarks import CAUSAL_GROUP
from mlx_ops.measure.tables import markdown

DOCS = Path(__file__).parents[1] / "docs"
_BLOCK = re.compile(r"(<!-- generated: ([\w -]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_NOT_MEASURED = "`docs/data/speed.json` does not have these cases yet."
_TIE = 1.03  # a speed-up below this is a tie or a loss

# The README's cases, by group, name and shape. A case that has only one shape needs none. The
# lengths are multiples of 128, since at others stock's attention on CUDA is far slower than usual.
_HEADLINE = {
    "Qwen 3 1.7B: a LoRA step on 2,048 tokens": ("models", "Qwen 3 1.7B, LoRA step", (1, 2049)),
    "Qwen 3 1.7B: a LoRA step on 4,096 tokens": ("models", "Qwen 3 1.7B, LoRA step", (1, 4097)),
    "Gemma 2 2B: a LoRA step on 2 x 2,048 tokens": ("models", "Gemma 2 2B, LoRA step", (2, 2049)),
    "Gemma 3 1B: a LoRA step on 8,192 tokens": ("models", "Gemma 3 1B, LoRA step", (1, 8193)),
    "Training attention: a window of 1,024": ("attention + backward", "Window of 1,024", ()),
    "Training attention: 16 packed documents": ("attention + backward", "16 packed documents", ()),
}


def _load(name: str) -> Result:
    found: Result = json.loads((DOCS / "data" / f"{name}.json").read_text())
    return found


def _setting(record: Result) -> str:
    names = {
        "mlx": "MLX",
        "python": "Python",
        "torch": "PyTorch",
        "liger_kernel": "Liger Kernel",
        "fla": "Flash Linear Attention",
    }
    found = record["environment"]
    versions = ", ".join(f"{name} {found[key]}" for key, name in names.items() if key in found)
    return f"{found['device']}, `{found['backend']}` backend; {versions}."


def headline(record: Result) -> str:
    """The README's table, of those of its cases that have been measured."""
    results = {(r["group"], r["name"], tuple(r["shape"])): r for r in record["results"]}
    results = {(r["group"], r["name"], ()): r for r in record["results"]} | results
    chosen = {title: r for title, key in _HEADLINE.items() if (r := results.get(key))}
    if len(commits := {r["commit"] for r in chosen.values()}) != 1:
        found = ", ".join(f"{title} ({r['commit']})" for title, r in chosen.items())
        raise ValueError(f"The README's figures must be from one commit. Measure again: {found}.")

    def memory(r: Result, baseline: str) -> str:
        return f"{r['ours_mib'] / r[baseline]:.0%}" if baseline in r else ""

    columns = {
        "Case": [*chosen],
        "Memory, of stock's": [memory(r, "stock_mib") for r in chosen.values()],
        "Of stock's with checkpointing": [memory(r, "checkpointed_mib") for r in chosen.values()],
        "Speed over stock": [f"{tables.speedup_text(r)}x" for r in chosen.values()],
        "Faster peer": [*map(tables.faster_peer, chosen.values())],
    }
    shown = {heading: cells for heading, cells in columns.items() if any(cells)}
    table = markdown([*shown], [*zip(*shown.values(), strict=True)])
    return f"{table}\n\nOn an {record['environment']['device']}, at commit {commits.pop()}."


def _blocks() -> dict[str, str]:
    speed, errors = _load("speed"), _load("accuracy")
    results = speed["results"]

    def group(name: str, *without: str) -> str:
        if not (members := [r for r in results if r["group"] == name]):
            return _NOT_MEASURED
        table = tables.table([{k: v for k, v in r.items() if k not in without} for r in members])
        commits = {r["commit"] for r in members}
        return f"{table}\n\nMeasured at commit {commits.pop()}." if len(commits) == 1 else table

    def over_flex(name: str, column: str = "FlexAttention") -> str:
        if not (raced := [r for r in results if r["group"] == name and "rivals" in r]):
            return _NOT_MEASURED
        mean = statistics.geometric_mean(r["rivals"][column] / r["ours_us"] for r in raced)
        return f"The geometric mean of our speed over FlexAttention's is {mean:.2f}x."

    def title(r: Result) -> str:
        is_vague = "flops" in r or r["group"].startswith(("decode", "linear", "fused", "mask"))
        return f"{r['group']}, {r['name']}" if is_vague else str(r["name"])

    memory, times = ("ours_mib", "kernel_mib", "stock_mib"), ("ours_us", "kernel_us", "stock_us")
    behind = [
        r
        for r in results
        if r["group"] not in ("maps", "small", "Metal's route", CAUSAL_GROUP)
        and "stock_us" in r
        and speedup(r) < _TIE
    ]
    return {
        "setting": f"{_setting(speed)}\n\n```sh\n{speed['command']}\n```",
        "headline": headline(speed),
        "behind": "\n".join(
            f"- {title(r)}, {tables.shape(r)}, {r['dtype']}: {tables.speedup_text(r)}x"
            for r in behind
        ),
        **{name: group(name, "name") for name in ("forward", "backward")},
        "small": group("small"),
        "narrow": group("narrow", "name"),
        "quantized": group("quantized", "name", "dtype"),
        **{name: group(name, "dtype") for name in ("rows", "decode", "large", "models", "packing")},
        "experts": group("experts", "shape", "dtype"),
        "metal route": group("Metal's route", "dtype"),
        "distributions": group("distributions", "shape", "dtype", "copy_us"),
        "linear": group("linear", "shape", "dtype"),
        "attention": group("attention", "shape", "dtype", *memory),
        "attention backward": group("attention + backward", "shape", "dtype", *memory),
        "attention memory": group("attention + backward", "shape", "dtype", "rivals", *times),
        "widths": group("widths", "shape", "dtype"),
        "widths backward": group("widths + backward", "shape", "dtype"),
        "gated delta": group("gated delta", "shape", "dtype"),
        "gated delta backward": group("gated delta + backward", "shape", "dtype"),
        "mamba": group("Mamba-2", "shape", "dtype"),
        **{name: group(name, "dtype") for name in ("convolution", "hybrid")},
        "over flex": over_flex("attention + backward"),
        "widths over flex": over_flex("widths + backward"),
        "variants over flex": over_flex("variants + backward", "FlexAttention, µs"),
        "adapters": group("adapters", "dtype"),
        "post training": group("post-training", "dtype"),
        "maps": group("maps", "shape"),
        **{name: group(name, "dtype") for name in ("vision", "fused", "block masks")},
        "fused backward": group("fused + backward", "dtype"),
        "variants": group("variants + backward", "dtype"),
        "causal block mask": group(CAUSAL_GROUP, "dtype"),
        "mask arrays": group("mask arrays + backward", "dtype"),
        "optimizers": group("optimizers"),
        "accuracy": f"{_setting(errors)}\n\n{accuracy.table(errors['results'])}",
    }


def filled(page: Path, blocks: dict[str, str]) -> str:
    """The text of a page, with these of its generated blocks filled in."""
    return _BLOCK.sub(
        lambda m: f"{m[1]}{blocks[m[2]]}\n{m[3]}" if m[2] in blocks else m[0],
        page.read_text("utf-8"),
    )


def pages() -> dict[Path, str]:
    """Each page, and its text with the figures filled in."""
    blocks, paths = _blocks(), [DOCS.parent / "README.md", *DOCS.rglob("*.md")]
    return {path: filled(path, blocks) for path in paths}


def chart(record: Result) -> Figure:
    """Share of the copy limit against row length, for the forward pass."""
    figure = Figure((9, 3.6), layout="constrained")
    for axes, dtype in zip(
        figure.subplots(1, 2, sharey=True), ("float32", "bfloat16"), strict=True
    ):
        results = [r for r in record["results"] if (r["group"], r["dtype"]) == ("forward", dtype)]
        lines = [
            {"mlx_ops": share(r), "mx.softmax": share(r) / speedup(r), **r.get("rivals", {})}
            for r in results
        ]
        for name in dict.fromkeys(name for line in lines for name in line):
            points = [
                (r["shape"][1], 100 * line[name])
                for r, line in zip(results, lines, strict=True)
                if name in line
            ]
            width = 2.5 if name == "mlx_ops" else 1
            axes.plot(
                *zip(*points, strict=True), marker="o", markersize=3, linewidth=width, label=name
            )
        axes.set(xscale="log", xlabel="Row length", title=dtype, ylim=(0, 110))
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("Share of the copy limit, %")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False
    )
    figure.suptitle(f"Softmax on an {record['environment']['device']}")
    return figure


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, "utf-8")
    chart(_load("speed")).savefig(DOCS / "softmax.png", dpi=110)
