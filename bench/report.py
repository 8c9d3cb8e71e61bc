"""Write the figures of `docs/data/` into the docs, and draw their chart."""

import json
import re
import statistics
from pathlib import Path

from matplotlib.figure import Figure

from bench import accuracy, tables
from bench.tables import Result, share, speedup
from mlx_ops.measure.tables import markdown

DOCS = Path(__file__).parents[1] / "docs"
_BLOCK = re.compile(r"(<!-- generated: ([\w -]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_TIE = 1.03  # a speed-up below this is a tie or a loss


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


def _headline(results: list[Result]) -> str:
    def named(name: str, group: str | None = None) -> Result:
        return next(r for r in results if r["name"] == name and group in (None, r["group"]))

    def mean(group: str) -> str:
        return (
            f"{statistics.geometric_mean(speedup(r) for r in results if r['group'] == group):.2f}x"
        )

    def times(name: str) -> str:
        return f"{speedup(named(name)):.2f}x"

    def lean(name: str, group: str | None = None) -> str:
        case = named(name, group)
        return f"{speedup(case):.2f}x, in {case['ours_mib'] / case['stock_mib']:.0%} of the memory"

    packed = next(r for r in results if r["name"].endswith("documents, against the patch alone"))
    trained, on_a_mac = "attention + backward", "Metal's route"
    models = ("Gemma 3 1B", "Qwen 3 1.7B", "Gemma 2 2B")
    trained_models = (
        *models,
        "Gemma 4 E2B",
        "Qwen 3 1.7B, DoRA",
        "Llama 3.2 3B, 4 bits",
        "Qwen 3 MoE",
    )
    rows = [
        *(
            (f"{model}: a LoRA step", lean(f"{model}, LoRA step", "models"))
            for model in trained_models
        ),
        *(
            (f"{model}: a LoRA step on MLX's products", lean(f"{model}, LoRA step", on_a_mac))
            for model in ("Llama 3.2 3B, 4 bits", "gpt-oss")
        ),
        ("Packing, over the patched model without it", lean(packed["name"])),
        ("Qwen 3 1.7B: a compiled GRPO update", lean("GRPO, 2 prompts with 8 completions")),
        ("Qwen 3 1.7B: a compiled DPO step", lean("DPO, 4 pairs")),
        ("Qwen 3 1.7B: distillation from 4B", lean("Distillation from a 4B teacher")),
        ("Gemma 3 1B: prefill of 8,192 tokens", times("Gemma 3 1B, prefill")),
        *((f"{model}: decoding", times(f"{model}, decoding")) for model in models),
        ("Training attention: 16 packed documents", lean("16 packed documents", trained)),
        ("Training attention: a window of 1,024", lean("Window of 1,024", trained)),
        ("Training Mamba-2's scan", lean("1 group of B and C")),
        ("Softmax, geometric mean of 18 shapes and types", mean("forward")),
        ("Projection and capped loss, frozen head", lean("cross entropy, frozen head")),
    ]
    return markdown(["Case", "Speed over stock MLX"], rows, left=2)


def _blocks() -> dict[str, str]:
    speed, errors = _load("speed"), _load("accuracy")
    results = speed["results"]

    def group(name: str, *without: str) -> str:
        members = [r for r in results if r["group"] == name]
        return tables.table([{k: v for k, v in r.items() if k not in without} for r in members])

    def over_flex(name: str) -> str:
        raced = (r for r in results if r["group"] == name and "rivals" in r)
        mean = statistics.geometric_mean(r["rivals"]["FlexAttention"] / r["ours_us"] for r in raced)
        return f"The geometric mean of our speed over FlexAttention's is {mean:.2f}x."

    def title(r: Result) -> str:
        return (
            f"{r['group']}, {r['name']}"
            if "flops" in r or r["group"] in ("decode", "linear")
            else r["name"]
        )

    memory, times = ("ours_mib", "kernel_mib", "stock_mib"), ("ours_us", "kernel_us", "stock_us")
    behind = [
        r
        for r in results
        if r["group"] not in ("maps", "small", "Metal's route")
        and "stock_us" in r
        and speedup(r) < _TIE
    ]
    return {
        "setting": f"{_setting(speed)}\n\n```sh\n{speed['command']}\n```",
        "device": _setting(speed),
        "headline": _headline(results),
        "behind": "\n".join(
            f"- {title(r)}, {tables.shape(r)}, {r['dtype']}: {speedup(r):.2f}x" for r in behind
        ),
        **{name: group(name, "name") for name in ("forward", "backward")},
        "small": group("small"),
        "narrow": group("narrow", "name"),
        "quantized": group("quantized", "name", "dtype"),
        **{name: group(name, "dtype") for name in ("rows", "decode", "large", "models", "packing")},
        "experts": group("experts", "shape", "dtype"),
        "metal route": group("Metal's route", "shape", "dtype", "stock_us"),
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
        "adapters": group("adapters", "dtype"),
        "post training": group("post-training", "dtype"),
        "maps": group("maps", "shape"),
        "accuracy": f"{_setting(errors)}\n\n{accuracy.table(errors['results'])}",
    }


def filled(page: Path, blocks: dict[str, str]) -> str:
    """The text of a page, with these of its generated blocks filled in."""
    return _BLOCK.sub(
        lambda m: f"{m[1]}{blocks[m[2]]}\n{m[3]}" if m[2] in blocks else m[0],
        page.read_text("utf-8"),
    )


def pages() -> dict[Path, str]:
    """Each page that has figures, and its text."""
    blocks, paths = _blocks(), [DOCS.parent / "README.md", DOCS / "speed.md", DOCS / "accuracy.md"]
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
