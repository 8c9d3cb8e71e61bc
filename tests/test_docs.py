"""The docs: their examples run, their links lead somewhere, and they stay short."""

import re

import mlx.core as mx
import pytest

from bench import report
from tests.pages import ROOT, examples, run_examples

PAGES = [str(path.relative_to(ROOT)) for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"))]
STANDALONE = ["README.md", "docs/reference/ops.md"]
ON_KERNELS = ["docs/define-map.md", "docs/fuse.md"]
# The other pages with examples, and the tests that run them.
ELSEWHERE = {
    "docs/attention-variants.md": "tests/ops/attention/test_recipes.py",
    "docs/emulator.md": "tests/test_docs.py",
    "docs/memory.md": "tests/lm/test_guides.py",
    "docs/models.md": "tests/lm/test_guides.py",
    "docs/own-model.md": "tests/patching/test_patch.py",
    "docs/post-training.md": "tests/lm/losses/test_mlx_lm_lora.py",
    "docs/vision.md": "tests/lm/vlm/test_training.py",
}


def prose(page):
    """The text without its generated parts."""
    return re.sub(r"(?s)<!-- generated.*?<!-- end -->", "", (ROOT / page).read_text("utf-8"))


def test_every_page_with_examples_has_a_test():
    assert {page for page in PAGES if examples(page)} == {*STANDALONE, *ON_KERNELS, *ELSEWHERE}
    for page, test in ELSEWHERE.items():
        assert page in (ROOT / test).read_text("utf-8")


def test_the_examples_of_the_readme_run(capsys):
    page = run_examples("README.md")
    assert mx.allclose(page["y"], mx.fast.rms_norm(page["x"], None, 1e-6), 2e-2, 1e-3)
    assert re.search(
        r"(?s)Speed over the faster baseline.*attention \(x2\)", capsys.readouterr().out
    )


def test_the_example_of_the_online_softmax_is_right():
    page = run_examples("docs/reference/ops.md")
    assert mx.allclose(page["result"], mx.softmax(page["scores"], -1) @ page["values"], atol=1e-5)


@pytest.mark.kernels
@pytest.mark.parametrize("page", ON_KERNELS)
def test_the_examples_of_your_own_kernels_run(backend, programs, page):
    run_examples(page)
    assert programs


def test_the_example_of_the_emulator_runs(emulator):
    assert run_examples("docs/emulator.md")["total"].item() == 2016


@pytest.mark.parametrize("page", sorted(PAGES))
def test_a_page_is_short_and_its_links_lead_somewhere(page):
    assert len(prose(page).split()) < (650 if page == "README.md" else 2500)
    text = re.sub(r"(?s)```.*?```|`[^`\n]*\]\([^`\n]*`", "", prose(page))
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{path}#{anchor}"


def test_the_docs_hold_the_committed_figures():
    for path, text in report.pages().items():
        assert path.read_text("utf-8") == text, "run python -m bench.report"
        assert "-->\n<!-- end" not in text, f"{path} has an empty block"
