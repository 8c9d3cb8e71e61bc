"""The snippets of docs/post-training.md, in mlx-lm-lora's trainers."""

import pytest

pytest.importorskip("mlx_lm_lora")

import mlx.core as mx
import mlx.optimizers as optimizers
import mlx_lm
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm_lora.trainer import dpo_trainer, grpo_trainer

from mlx_ops.runtime.internals.transforms import without_compile
from tests.lm.architectures import tokens
from tests.lm.losses.test_post_training import adapted
from tests.lm.survey import assert_same_step
from tests.pages import run_examples

ROWS = tokens(4, 9).tolist()


def dpo(model, reference, _, optimizer, names, **options):
    starts = {"chosen_prompt_length": 4, "rejected_prompt_length": 4}
    data = [{"chosen": row, "rejected": row[:4] + row[:3]} | starts for row in ROWS]
    args = dpo_trainer.DPOTrainingArgs(**options)
    dpo_trainer.train_dpo(model, reference, optimizer, data, args=args)


def grpo(model, reference, tokenizer, optimizer, names, **options):
    def length(completions, **_):
        return [float(len(text)) for text in completions]

    data = [(row[: 3 + i], [2], "", "") for i, row in enumerate(ROWS)]
    args = grpo_trainer.GRPOTrainingArgs(max_completion_length=6, temperature=2.0, **options)
    loss = names.get("grpo_loss", grpo_trainer.grpo_loss)
    grpo_trainer.train_grpo(
        model,
        reference,
        tokenizer,
        optimizer,
        data,
        None,
        [length],
        args,
        loss,
        end_answer_token="",
    )


@pytest.mark.parametrize("train", [dpo, grpo])
def test_they_train_as_the_trainers_own_code_does(folder, monkeypatch, train):
    monkeypatch.setattr(dpo_trainer, "get_token_scores", dpo_trainer.get_token_scores)
    if not mx.metal.is_available():  # The DPO trainer expects a Mac.
        info, limit = mx.device_info, {"max_recommended_working_set_size": 0}
        monkeypatch.setattr(mx, "device_info", lambda *device: limit | info(*device))
        monkeypatch.setattr(mx, "set_wired_limit", lambda _: None)

    def changes(ours):
        mx.random.seed(0), np.random.seed(0)
        model, tokenizer = mlx_lm.load(folder)
        before, names = dict(tree_flatten(adapted(model).trainable_parameters())), {"model": model}
        if ours:
            names = run_examples("docs/post-training.md", **names)
        reference = names["reference"] if ours else mlx_lm.load(folder)[0]
        options = {"batch_size": 2, "iters": 2, "adapter_file": folder / "adapters.safetensors"}
        mx.random.seed(1)
        train(model, reference, tokenizer, optimizers.SGD(0.1), names, **options)
        after = dict(tree_flatten(model.trainable_parameters()))
        return mx.array(0.0), 0, {name: after[name] - before[name] for name in before}

    with without_compile():
        want = changes(False)
        assert all(abs(change).max() > 1e-5 for change in want[2].values())
        assert_same_step(changes(True), want, 2e-3)
