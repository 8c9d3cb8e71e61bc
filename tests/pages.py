"""The examples in the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def examples(page, language="python"):
    text = (ROOT / page).read_text("utf-8")
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


def run_examples(page, **given):
    """Runs a page's examples in order, and gives the names that they define."""
    names = {"__name__": "example", **given}
    for example in examples(page):
        exec(compile(example, page, "exec"), names)
    return names
