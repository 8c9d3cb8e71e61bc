import dataclasses
import json

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten


@pytest.fixture
def folder(tmp_path):
    """A model, its tokenizer and a data set."""
    # These need mlx-lm, without which the tests that use this are skipped.
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    from tests.lm.architectures import VOCABULARY, tiny, tokens

    model = tiny("gemma3_text")
    mx.save_safetensors(str(tmp_path / "model.safetensors"), dict(tree_flatten(model.parameters())))
    (tmp_path / "config.json").write_text(json.dumps(dataclasses.asdict(model.args)))
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(
        tokenizer_object=words,
        eos_token="w1",
        chat_template="{% for m in messages %}{{ m.content }} {% endfor %}",
    ).save_pretrained(tmp_path)
    texts = [" ".join(f"w{t}" for t in row[i:]) for i, row in enumerate(tokens(8, 30).tolist())]
    for split in ("train", "valid", "test"):
        (tmp_path / f"{split}.jsonl").write_text(
            "".join(json.dumps({"text": text}) + "\n" for text in texts)
        )
    return tmp_path
