"""Every lever gives the gradients of a plain step."""

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map

from mlx_ops import lm
from mlx_ops.lm.cli.phases import with_mlx_lms_checkpoints
from mlx_ops.lm.memory.layers import layers_of
from mlx_ops.lm.memory.search import choices
from mlx_ops.lm.packing.batches import packed_batches
from mlx_ops.patching.levers import model_levers
from mlx_ops.patching.levers.layers import LayerLevers
from mlx_ops.runtime.internals.transforms import without_compile
from mlx_ops.runtime.trees import size_of
from tests.helpers import normal, slow
from tests.lm.architectures import tiny, tokens
from tests.lm.outcomes import EXPECTED
from tests.lm.steps import with_adapters
from tests.lm.survey import COMPLETIONS, PROMPTS, assert_same_step, training_step

pytestmark = pytest.mark.filterwarnings("ignore:.*makes all its logits")

TRAINABLE = [name for name, outcome in EXPECTED.items() if outcome != "no gradient"]
SAMPLE = "afm7 deepseek_v3 gemma4_text gpt_oss gptj llama4 nemotron_h qwen3_5 rwkv7 spark2_5"

# Whether MLPs run in tiles, whether layers run again, whether in groups, and whether rows in turn.
SETTINGS = {"MLPs": (1, 0, 0, 0), "layers": (0, 1, 0, 0), "rows": (0, 0, 0, 1), "all": (1, 1, 1, 1)}


@pytest.fixture(autouse=True)
def _not_compiled():
    with without_compile():
        yield


def pull_levers(model, tiles, recomputes, groups, splits, tile=5):
    chosen = tuple(
        LayerLevers(
            each.path, each.mlps * tiles, each.can_repeat * recomputes, 2 * (k % 2) * groups
        )
        for k, each in enumerate(layers_of(model))
    )
    model_levers.install(
        model, model_levers.Levers(chosen, tile, 1, 1 if splits else 999, (chosen, tile)), 0
    )


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[pytest.mark.exhaustive] * (n not in SAMPLE.split()))
        for n in TRAINABLE
    ],
)
def test_on_an_architecture_whose_weights_are_all_trained(name):
    with mx.stream(mx.cpu):
        lm.patch(model := tiny(name).train(), verify=False)
        want = training_step(model, lm.loss)
        for setting in SETTINGS.values():
            pull_levers(model, *setting)
            assert_same_step(training_step(model, lm.loss), want, 5e-4)
        if name == "dbrx":  # It reads its routing into NumPy, so mlx-lm cannot compile it either.
            with pytest.raises(ValueError, match=r"^\[fit\] .* cannot be predicted"):
                lm.fit(model, 2, 13, memory="1GB")
        else:
            assert lm.fit(model, 2, 13, memory="1GB").peak > size_of(model.state)


@pytest.mark.parametrize(
    ("name", "repeatable", "mlps"),
    [
        ("llama", [True] * 2, ("mlp",)),
        ("qwen3_moe", [True] * 2, ("mlp",)),
        ("gemma4_text", [True] * 4, ("mlp",)),  # Its layers pass their keys on as results.
        ("afm7", [False, True], ("mlp",)),  # Its first layer passes its keys on in a cache.
        ("mamba2", [True] * 2, ()),
    ],
)
def test_which_levers_suit_a_layer(name, repeatable, mlps):
    found = layers_of(tiny(name))
    assert ([each.can_repeat for each in found], found[0].mlps) == (repeatable, mlps)


@pytest.mark.parametrize("fault", ["mixes tokens", "is random", "leaks"])
def test_a_module_that_a_lever_would_break_goes_without_it(fault):
    model, shared = tiny("llama"), []

    class Odd(type(model.layers[0].mlp)):
        def __call__(self, x):
            if fault == "leaks":
                shared[:] = [x] if self.gives else shared
                return super().__call__(x + shared[0])
            return super().__call__(
                x.cumsum(1) if fault == "mixes tokens" else x + mx.random.normal(x.shape)
            )

    for number, layer in enumerate(model.layers):
        layer.mlp = Odd(model.args)
        layer.mlp.gives = number == 0
    found = {(each.can_repeat, each.mlps) for each in layers_of(model)}
    assert found == {(fault == "mixes tokens", ())}


@pytest.mark.parametrize("name", ["gemma3_text", slow("qwen3_5")])
def test_packed_rows_with_adapters(backend, name):
    lm.patch(model := with_adapters(name).train(), verify=False)
    documents = [(row[: 3 + 2 * k], k % 3) for k, row in enumerate(tokens(5, 12).tolist())]
    batch = next(packed_batches(documents, 3, 16, seed=0))
    packed = lambda model, *_: lm.loss(model, *batch)  # noqa: E731
    want = training_step(model, packed)
    pull_levers(model, *SETTINGS["all"], tile=8)
    assert_same_step(training_step(model, packed), want, 1e-3)
    value, count = lm.loss(model, *batch)
    assert (value.item(), count.item()) == (pytest.approx(want[0].item(), 1e-4), want[1])


def test_completions_and_a_reference_without_adapters():
    def loss(model, *_):
        with lm.without_adapters(model):
            reference = lm.completion_logprobs(model, PROMPTS, COMPLETIONS)[0]
        own = lm.completion_logprobs(model, PROMPTS, COMPLETIONS)[0]
        return mx.square(own - reference).sum(), mx.array(0)

    lm.patch(model := with_adapters("qwen3").train())
    want = training_step(model, loss)
    pull_levers(model, *SETTINGS["all"])
    assert_same_step(training_step(model, loss), want, 1e-3)


def with_dropout(checkpointed=False):
    model = with_adapters("llama").train()
    for module in model.modules():
        if "lora_a" in module:
            module.dropout = nn.Dropout(0.3)
    if checkpointed:
        with_mlx_lms_checkpoints(model)
    return model


def seeded_step(model):
    mx.random.seed(1)
    return training_step(model, lm.loss)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_dropout_has_the_masks_of_a_plain_step_unless_the_tokens_are_split(checkpointed):
    want = seeded_step(with_dropout())
    pull_levers(model := with_dropout(checkpointed), 1, 1, 1, 0, tile=99)
    assert_same_step(seeded_step(model), want)


@pytest.mark.parametrize("setting", ["MLPs", "all"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_with_dropout_in_tiles_the_gradient_is_that_of_the_loss(checkpointed, setting):
    pull_levers(model := with_dropout(checkpointed), *SETTINGS[setting])
    weights, gradients = model.trainable_parameters(), seeded_step(model)[2]
    direction = tree_map(lambda w: normal(w.shape, std=1e-3, seed=5), weights)
    values = []
    for sign in (1, -1):
        model.update(tree_map(lambda w, d, sign=sign: w + sign * d, weights, direction))
        values.append(seeded_step(model)[0].item())
    slope = sum((gradients[name] * d).sum().item() for name, d in tree_flatten(direction))
    assert (values[0] - values[1]) / 2 == pytest.approx(slope, 0.02)


def test_groups_of_several_lengths():
    with mx.stream(mx.cpu):
        model = tiny("llama", num_hidden_layers=6, layer_types=None).train()
        lm.patch(model, verify=False)
        want, leanest = training_step(model, lm.loss), choices(layers_of(model), 1, 13)[-1]
        assert [each.grouped for each in leanest.layers] == [0, 0, 3, 0, 2, 0]
        model_levers.install(model, leanest, 0)
        assert_same_step(training_step(model, lm.loss), want, 5e-4)
