"""The data files of `lora`, and the batches made from them."""

import itertools
import json
from types import SimpleNamespace

import pytest

pytest.importorskip("mlx_lm")

import numpy as np
from mlx_lm.tuner import trainer

from mlx_ops.lm.cli.data import DataError, load_local_dataset
from mlx_ops.lm.packing.batches import counted_batches

ROWS = [{"text": "caf\u00e9 au\u2028lait"}, {"text": "tea"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def read(folder, contents):
    data = contents if isinstance(contents, bytes) else contents.encode()
    (folder / "train.jsonl").write_bytes(data)
    train, valid, _ = load_local_dataset(folder, None, SimpleNamespace())
    assert valid == []
    return [train[i] for i in range(len(train))]


@pytest.mark.parametrize(
    "form",
    ["{}\n{}\n", "{}\n{}", "\ufeff{}\r\n{}\r\n", "\n{}\n \n{}\n\n", "{}\r{}\r"],
    ids=["clean", "no last newline", "from Windows", "blank lines", "carriage returns"],
)
def test_a_file_gives_the_rows_of_a_clean_one(tmp_path, capsys, form):
    assert read(tmp_path, form.format(*LINES)) == ROWS
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("full", "field"),
    [
        ({"text": "tea"}, "text"),
        ({"prompt": "", "completion": "tea"}, "completion"),
        ({"messages": [{"role": "user", "content": "tea"}]}, "messages"),
    ],
)
def test_empty_rows_are_skipped_and_counted(tmp_path, capsys, full, field):
    rows = [full | {field: None}, full, full | {field: [] if field == "messages" else " "}]
    assert read(tmp_path, "\n".join(map(json.dumps, rows))) == [full]
    assert "skipped 2 empty rows" in capsys.readouterr().err


QUESTION, ANSWER = {"role": "user", "content": "Tea?"}, {"role": "assistant", "content": "Yes."}
TURNS = [{"from": "human", "value": "Tea?"}, {"from": "gpt", "value": "Yes."}]


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": TURNS, "id": 7},
        {"messages": TURNS},
        {"prompt": [QUESTION], "completion": [ANSWER]},
        {"prompt": [QUESTION], "completion": "Yes."},
        {"prompt": None, "completion": None, "messages": [QUESTION, ANSWER]},
    ],
)
def test_a_chat_in_another_form_gives_the_messages_of_a_clean_one(tmp_path, row):
    assert read(tmp_path, json.dumps(row)) == [{"messages": [QUESTION, ANSWER]}]


@pytest.mark.parametrize("completion", [None, ""])
def test_text_beside_a_null_prompt_is_text(tmp_path, completion):
    row = {"prompt": None, "completion": completion, "text": "tea"}
    assert read(tmp_path, json.dumps(row)) == [{"text": "tea"}]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (LINES[1].encode("utf-16"), "is not UTF-8"),
        (json.dumps(ROWS), "line 1: it must be one JSON object, got a list"),
        (f"{LINES[1]}\n{LINES[1]},", "line 2: each line must be one JSON object"),
        (f'{LINES[1]}\n\n{{"txt": "a"}}', "line 3: it lacks the field 'text'"),
        ('{"text": 7}', "line 1: 'text' must be a str, got 7"),
        ('{"text": "\\ud83d tea"}', "line 1: it has '.ud83d', which is half of a surrogate pair"),
        ('{"messages": ["tea"]}', "line 1: each message must have a 'role'"),
        ('{"messages": [{"role": "user"}]}', "line 1: a message's 'content' must be text"),
        ('{"conversations": [{"from": "cat", "value": ""}]}', "line 1: a turn is from 'cat'"),
        ('{"prompt": null, "completion": "a"}', "line 1: 'prompt' must be a str, got None"),
        ('{"text": "a"}\n{"prompt": "a", "completion": "b"}', "line 2: it has .'prompt'"),
        ('{"Text": "a"}', "line 1: it needs the fields .* and has .'Text',."),
    ],
)
def test_a_file_of_no_use_says_where_and_why(tmp_path, contents, message):
    with pytest.raises(DataError, match=rf"train\.jsonl,? {message}"):
        read(tmp_path, contents)


def test_masked_prompts_make_no_more_shapes_of_step_than_stock():
    generator = np.random.default_rng(0)
    data = [([1] * n, int(generator.integers(n))) for n in generator.integers(9, 700, 400).tolist()]
    stock, ours = (
        list(itertools.islice(batches(data, 4, 2048, loop=True, seed=1, **more), 250))
        for batches, more in ((trainer.iterate_batches, {}), (counted_batches, {"steps": 250}))
    )
    assert [each[1].tolist() for each in ours] == [
        [[first, length - 1] for first, length in each[1].tolist()] for each in stock
    ]
    shapes = {(batch.shape, positions.size) for batch, _, _, positions in ours}
    assert len(shapes) == len({batch.shape for batch, _ in stock})
    assert sum(each[3].size for each in ours) < 0.9 * sum(each[0].size for each in ours)
