"""Time mlx_ops against stock MLX on this device, at sizes that fit it."""

import argparse
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import mlx.core as mx

from bench import harness, tables
from bench.record import Key, Record, key_of
from mlx_ops.families import FAMILIES
from mlx_ops.families.attention import variant_benchmarks
from mlx_ops.families.attention.benchmarks import SHAPES, WIDTHS
from mlx_ops.families.attention.recipes import RECIPES
from mlx_ops.families.benchmark import Case
from mlx_ops.families.experts.benchmarks import SETTINGS
from mlx_ops.families.fused.functions import FUNCTIONS
from mlx_ops.families.recurrent import benchmarks as recurrent
from mlx_ops.measure import parallel, timing


def _stage(case: Case) -> str:
    """The case's group, if that takes too much memory for several processes to share."""
    return case.group if case.exclusive else ""


def _key(case: Case) -> Key:
    return case.group, case.name, case.shape, timing.type_name(case.dtype)


def _cases(options: argparse.Namespace, every: bool = False) -> list[Case]:
    cases = [case for family in FAMILIES for case in family.benchmarks()]
    if options.models:
        from bench.distillation import divergence_cases
        from bench.hybrids import hybrid_cases
        from bench.models import model_cases
        from bench.post_training import post_training_cases
        from bench.quantized import quantized_cases

        cases += [*divergence_cases(), *quantized_cases(), *model_cases(), *hybrid_cases()]
        cases += post_training_cases()
    if options.models and find_spec("mlx_vlm"):
        from bench.vision import vision_cases

        cases += vision_cases()
    if every:
        return cases
    named = (c for c in cases if any(text in f"{c.group} {c.name}" for text in options.k or [""]))
    return [case for case in named if _key(case) not in options.done]


def _prepare(
    options: argparse.Namespace, stage: str, rank: int, jobs: int
) -> Iterator[harness.Timer]:
    if mx.default_device().type == mx.cpu:
        mx.disable_compile()  # each fused chain would start a C++ compiler
    for case in [c for c in _cases(options) if _stage(c) == stage][rank::jobs]:
        if stage:  # It is timed as soon as it is checked, and a model's step is slow to trace.
            case = case._replace(inputs=cache(case.inputs))
        try:
            harness.check(case)
        except ArithmeticError as error:  # The other cases still run.
            yield partial(dict, wrong=str(error))
            continue
        timing.release()
        rounds = min(options.rounds, 3) if stage else options.rounds
        timer: harness.Timer = partial(harness.measured, case, rounds)
        if options.rivals and (theirs := _rivals(case, rounds)):
            timer = partial(lambda ours, theirs: ours() | {"rivals": theirs()}, timer, theirs)
        yield timer


def _rivals(case: Case, rounds: int) -> Callable[[], dict[str, float]] | None:
    """The function that times other frameworks on the case, if any has it."""
    from bench import attention_rivals, expert_rivals, rivals

    if case.group == "forward":
        return rivals.prepare(case.shape, timing.type_name(case.dtype), case.batch, rounds)
    if case.group.startswith("fused") and case.name in FUNCTIONS:
        return rivals.compiled(
            FUNCTIONS[case.name], case.shape, "backward" in case.group, case.batch, rounds
        )
    if case.group == variant_benchmarks.GROUP:
        sizes = *variant_benchmarks.heads_and_length(), case.shape[1]
        return attention_rivals.variant(RECIPES[case.name], *sizes, case.batch, rounds)
    if case.group == "block masks":
        heads, length = variant_benchmarks.heads_and_length()
        return attention_rivals.making(RECIPES[case.name], heads, length, case.batch, rounds)
    if case.name == "AdamW":
        return rivals.adamw(case.shape, timing.type_name(case.dtype), case.batch, rounds)
    if case.group == "experts":
        setting = SETTINGS[case.name].fitted()
        plain = not (setting.rank or setting.quantization)
        return expert_rivals.prepare(setting, case.batch, rounds) if plain else None
    if case.group.startswith("gated delta") and find_spec("fla"):
        from bench import recurrent_rivals

        layer = recurrent.SETTINGS[case.name].fitted()
        if layer.sizes.by_channel:
            return None
        return recurrent_rivals.prepare(layer, "backward" in case.group, case.batch, rounds)
    if case.flops and (shape := (SHAPES | WIDTHS)[case.name].fitted()).size <= 256:
        return attention_rivals.prepare(shape, "backward" in case.group, case.batch, rounds)
    return None


def _record(options: argparse.Namespace, environment: dict[str, str]) -> Record | None:
    if options.json is None:
        return None
    if options.commit is None:
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        options.commit = subprocess.check_output(command, text=True).strip()
    flags = (
        f"{' --models' * options.models}{' --rivals' * options.rivals} --rounds {options.rounds}"
    )
    versions = {name: each for name, each in environment.items() if name != "mlx_ops"}
    header = {"command": f"python -m bench{flags}", "environment": versions}
    try:
        return Record(options.json, header, [*map(_key, _cases(options, every=True))])
    except ValueError as error:
        sys.exit(str(error))


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument(
        "-k", metavar="TEXT", action="append", help="only cases whose group or name has TEXT"
    )
    parser.add_argument("--json", type=Path, help="write the results here, beside its other cases")
    parser.add_argument("--commit", help="the commit to record there, if this is no git checkout")
    parser.add_argument(
        "--resume", action="store_true", help="skip the cases that the file has for this commit"
    )
    parser.add_argument(
        "--models", action="store_true", help="also whole models of mlx-lm, and of any mlx-vlm"
    )
    parser.add_argument(
        "--rivals", action="store_true", help="also PyTorch on CUDA, and Liger and FLA if installed"
    )
    parser.add_argument(
        "--rounds", type=int, default=9 if mx.default_device().type == mx.gpu else 1
    )
    parser.add_argument(
        "--jobs", type=int, default=1, help="processes that compile; one times at a time"
    )
    options = parser.parse_args(namespace=argparse.Namespace(done=set()))
    if options.resume and not options.json:
        parser.error("--resume needs --json")
    if options.rivals and not (find_spec("torch") and mx.cuda.is_available()):
        parser.error("--rivals needs PyTorch and an NVIDIA GPU")
    if not (cases := _cases(options)):
        parser.error(f"no case matches {options.k}")

    environment = timing.environment()
    if options.rivals:
        packages = {"torch": "torch", "liger_kernel": "liger_kernel", "fla": "fla-core"}
        environment |= {name: version(each) for name, each in packages.items() if find_spec(name)}
    print(", ".join(f"{key}: {value}" for key, value in environment.items()))
    results, wrong, record = list[tables.Result](), list[str](), _record(options, environment)
    if record and options.resume:
        options.done = {_key(case) for case in cases if record.has(_key(case), options.commit)}
        print(f"{len(options.done)} of {len(cases)} cases were done before.")
    cases = _cases(options)
    for stage in dict.fromkeys(map(_stage, cases)):
        count, jobs = sum(_stage(case) == stage for case in cases), 1 if stage else options.jobs
        for result in parallel.run(partial(_prepare, options, stage), count, jobs):
            if "wrong" in result:
                wrong.append(result["wrong"])
                continue
            results.append(result := result | {"commit": options.commit})
            if record:
                record.add(result)
    order = [*map(_key, cases)]
    results.sort(key=lambda result: order.index(key_of(result)))
    for group in dict.fromkeys(result["group"] for result in results):
        print(f"\n{group}\n{tables.table([r for r in results if r['group'] == group])}")
    if wrong:
        sys.exit("\n".join(["Not timed, since their results are wrong:", *wrong]))
