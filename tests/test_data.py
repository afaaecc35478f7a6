import codecs
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.errors import UsageError
from orchestrator.plan.inputs.documents import read_documents
from orchestrator.plan.write import write_run
from tests.support import ROOT, plan_for, setting

sys.path.insert(0, str(ROOT / "recipes"))
from lm_data import IGNORED, build_rows

TEXT = "The first line, café.\nAnd a second.\n"


def read(path, content, rows=100):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [
        json.loads(line) for line in read_documents(str(path), rows=rows, seq_len=8, packing=False).lines.splitlines()
    ]


def rows_for(folder, *overrides):
    run = plan_for("+experiment=cp_equivalence", *overrides).runs[0]
    write_run(run, folder)
    return build_rows(run.spec.settings, folder / run.folder)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", codecs.BOM_UTF8 + TEXT.encode()),
        ("a.txt", TEXT.encode("utf-16")),
        ("a.txt", TEXT.replace("\n", "\r\n")),
        ("a.txt", TEXT.replace("\n", "\r")),
        ("a.txt", "\n" + TEXT.replace("\n", "  \n\n").rstrip()),
        ("a.JSONL", "".join(json.dumps({"Text": line, "id": 1}) + "\r\n" for line in TEXT.splitlines())),
        ("a", "".join(json.dumps({"text": line}) + "\n" for line in TEXT.splitlines())),
    ],
)
def test_data_means_the_same_however_it_was_saved(tmp_path, name, content):
    assert read(tmp_path / name, content) == read(tmp_path / "clean.txt", TEXT)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "\n \n", "holds no text"),
        ("a.txt", "é".encode("latin-1"), "UTF-8"),
        ("a.txt", b"\0\1", "not a text file"),
        ("a.csv", "a,b", "convert it"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2: not JSON"),
        ("a.jsonl", '{"body": "a"}', 'line 1: Each line should hold "text"'),
        ("a.jsonl", "[1, -2]", "none negative"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [1]}', "labels"),
    ],
)
def test_bad_data_is_explained(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path / name, content)


@given(st.lists(st.lists(st.integers(0, 10**6), min_size=2, max_size=9), min_size=1, max_size=5))
def test_token_ids_arrive_unchanged(tmp_path_factory, rows):
    found = read(tmp_path_factory.mktemp("ids") / "a.jsonl", "\n".join(map(json.dumps, rows)))
    assert [document["input_ids"] for document in found] == rows


def test_no_more_of_a_file_is_read_than_the_run_uses(tmp_path):
    assert len(read(tmp_path / "a.jsonl", '"a"\n"b"\nnot JSON', rows=2)) == 2


def test_an_id_outside_the_vocabulary_is_refused(tmp_path):
    (tmp_path / "a.jsonl").write_text("[1, 288]")
    with pytest.raises(UsageError, match="token id 288"):
        plan_for("+experiment=cp_equivalence", setting("data.path", tmp_path / "a.jsonl"))


def test_built_in_rows_are_uneven_and_have_masked_prompts(tmp_path):
    rows = rows_for(tmp_path)
    assert len(rows) == 80
    assert len({int((row["labels"] != IGNORED).sum()) for row in rows[:8]}) > 4
    assert any(((row["labels"] == IGNORED) & (row["attention_mask"] == 1)).sum() > 5 for row in rows)


def test_rows_are_padded_on_either_side_or_packed(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "ab", "completion": "c"}')
    small = setting("data.path", tmp_path / "a.jsonl"), "train.seq_len=8"
    assert rows_for(tmp_path, *small)[0]["labels"].tolist() == [IGNORED, IGNORED, 99, 257, *[IGNORED] * 4]
    assert rows_for(tmp_path, *small, "data.padding=left")[0]["attention_mask"].tolist() == [0] * 4 + [1] * 4
    assert rows_for(tmp_path, *small, "data.packing=true")[0]["position_ids"].tolist() == [0, 1, 2, 3] * 2
