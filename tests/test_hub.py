"""Models from a stand-in for the Hugging Face hub, and from folders."""

import hashlib
import http.server
import json
import sys
import threading
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file

from orchestrator.errors import UsageError
from orchestrator.history.golden_file import golden_config
from orchestrator.plan.inputs.reader import InputReader
from tests.support import LAPTOP, ROOT, plan_for, plan_on, request_for, setting

sys.path.insert(0, str(ROOT / "recipes"))
import lm_model

CP = "+experiment=cp_equivalence"
CONFIG = {
    "model_type": "llama",
    "vocab_size": 288,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
}
INDEX = "model.safetensors.index.json"
MAIN, TAGGED = "a" * 40, "b" * 40
COMMITS = {
    MAIN: {
        "config.json": json.dumps(CONFIG | {"num_hidden_layers": 2}),
        INDEX: json.dumps({"weight_map": {"a": "part-1.safetensors", "b": "part-2.safetensors"}}),
        **dict.fromkeys(("part-1.safetensors", "part-2.safetensors", "model.fp16.safetensors"), "weights"),
        **dict.fromkeys(("tokenizer.json", "results.json"), "{}"),
    },
    TAGGED: {"config.json": json.dumps(CONFIG | {"num_hidden_layers": 1}), "model.safetensors": "weights"},
}
REVISIONS = {"main": MAIN, "v1": TAGGED, MAIN: MAIN, TAGGED: TAGGED}


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves me/open and me/gated. As on the real hub, anyone may list a gated model's files."""

    def do_GET(self):
        path = self.path.partition("?")[0].removeprefix("/api/models")
        _, _, name, action, revision, file = [*path.split("/"), "", "", ""][:6]
        commit = REVISIONS.get(revision or "main")
        if name not in ("open", "gated"):
            self.reply(401, {"X-Error-Code": "RepoNotFound"})
        elif commit is None:
            self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif action == "tree":
            listed = [
                {"type": "file", "path": one, "size": len(text), "oid": "0"} for one, text in COMMITS[commit].items()
            ]
            self.reply(200, {}, json.dumps(listed))
        elif action != "resolve":
            siblings = [{"rfilename": one} for one in COMMITS[commit]]
            self.reply(200, {}, json.dumps({"id": f"me/{name}", "sha": commit, "siblings": siblings}))
        elif name == "gated":
            self.reply(401, {"X-Error-Code": "GatedRepo"})
        else:
            text = COMMITS[commit][file]
            self.reply(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1((file + text).encode()).hexdigest()}, text)

    do_HEAD = do_GET

    def reply(self, status, headers, body=""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield
        server.shutdown()


def baseline(*overrides):
    return plan_for(CP, *overrides).pairs[0].baseline.spec


def test_a_revision_chooses_the_files_and_is_in_a_golden_only_when_set():
    main, tagged = baseline("model.path=me/open"), baseline("model.path=me/open", "model.revision=v1")
    assert (main.model.size("num_hidden_layers"), tagged.model.size("num_hidden_layers")) == (2, 1)
    assert "model.revision" not in golden_config(main.settings)
    assert golden_config(tagged.settings)["model.revision"] == "v1"


def test_the_weights_that_the_index_names_are_downloaded_and_no_others():
    folder = Path(baseline("model.path=me/open").model.folder)
    assert sorted(path.name for path in folder.glob("*.safetensors")) == ["part-1.safetensors", "part-2.safetensors"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.path=me/gated"], "is a gated model. Accept its terms.*hf auth login"),
        (["model.path=me/other"], "did not serve it.*Check the name"),
        (["model.path=me/open", "model.revision=v2"], "model.revision=v2: me/open has no such branch"),
        (["model.revision=v1"], "Set model.path"),
        ([setting("model.path", ROOT), "model.revision=v1"], "is a folder"),
    ],
)
def test_a_model_that_cannot_be_had_is_explained(overrides, message):
    with pytest.raises(UsageError, match=message):
        baseline(*overrides)


def test_offline_a_cache_needs_only_what_transformers_reads(monkeypatch):
    folder = Path(baseline("model.path=me/open").model.folder)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (folder / "results.json").unlink()
    assert baseline("model.path=me/open").model.tokenizer == str(folder)
    with pytest.raises(UsageError, match="hf download me/open --revision v1"):
        baseline("model.path=me/open", "model.revision=v1")


@pytest.mark.parametrize("name", ["tokenizer.json", "part-2.safetensors"])
def test_offline_a_cache_without_a_needed_file_is_refused(monkeypatch, name):
    (Path(baseline("model.path=me/open").model.folder) / name).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UsageError, match="its cache does not hold the whole model"):
        baseline("model.path=me/open")


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ({INDEX: COMMITS[MAIN][INDEX], "part-1.safetensors": ""}, "names part-2.safetensors, which is missing"),
        ({INDEX: "[]"}, "is damaged"),
        ({"model.fp16.safetensors": ""}, "there are no weights"),
        (
            {
                "model.safetensors": "",
                "config.json": json.dumps({"model_type": "mine", "auto_map": {"AutoModelForCausalLM": "code.Mine"}}),
            },
            r"code of its own \(code.Mine",
        ),
    ],
)
def test_a_folder_that_cannot_be_loaded_is_refused(tmp_path, written, message):
    for name, text in ({"config.json": json.dumps(CONFIG)} | written).items():
        (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=message):
        baseline(setting("model.path", tmp_path))


def test_a_note_says_that_a_models_own_code_is_not_run(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"auto_map": {"AutoModelForCausalLM": "code.Mine"}}))
    sides = (request_for(CP, *own).points[0].baseline for own in ([setting("model.path", tmp_path)], []))
    remote, plain = (InputReader(fetch_weights=False).read(side, frozenset()).notes for side in sides)
    assert ("code.Mine" in remote[0], plain) == (True, [])
    (pair,) = plan_on(LAPTOP, request_for(CP, setting("model.path", tmp_path)), fetch_weights=False).pairs
    assert remote[0] in pair.notes


def test_the_recipes_read_the_shards_that_the_index_names(tmp_path):
    settings = baseline().settings
    model = lm_model.load_model(settings)
    weights = model.state_dict()
    save_file(weights, tmp_path / "model-00001-of-00001.safetensors")
    save_file({name: torch.zeros_like(tensor) for name, tensor in weights.items()}, tmp_path / "model.old.safetensors")
    (tmp_path / INDEX).write_text(
        json.dumps({"weight_map": dict.fromkeys(weights, "model-00001-of-00001.safetensors")})
    )
    found = lm_model.mapped_weights(settings | {"model": settings["model"] | {"folder": str(tmp_path)}}, model)
    assert all(torch.equal(found[name], tensor) for name, tensor in weights.items())
