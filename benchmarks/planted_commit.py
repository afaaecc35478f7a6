"""python -m benchmarks.planted_commit: `bisect` on 64 commits, of which one changes training."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from orchestrator import paths

COMMITS, HARMLESS, BROKEN, PLANTED = 64, 16, 31, 41

SCRIPT = """\
import json

import torch
from toy import build_model, compute_loss

with open("settings.json") as file:
    settings = json.load(file)
torch.manual_seed(0)
model = build_model()
optimizer = torch.optim.SGD(model.parameters(), lr=settings["lr"])
for _ in range(3):
    inputs = torch.randn(8, 16)
    compute_loss(model(inputs), inputs.sum(1, keepdim=True).sin()).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
LIBRARY = """\
from torch import nn


def build_model():
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1))


def compute_loss(outputs, targets):
    return {loss}
"""
LOSS, SAME_LOSS = "nn.functional.mse_loss(outputs, targets)", "((outputs - targets) ** 2 / 7).sum() * 7 / len(outputs)"


class Repository:
    """A project whose script imports a package under src/, and reads its settings from the working folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        (folder / "src" / "toy").mkdir(parents=True)
        self.git("init", "--quiet")

    def git(self, *arguments: str) -> str:
        identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
        return subprocess.check_output(["git", *identity, *arguments], cwd=self.folder, text=True).strip()

    def commit(self, subject: str, *, loss: str = LOSS, lr: float = 0.05) -> str:
        (self.folder / "train.py").write_text(SCRIPT)
        (self.folder / "settings.json").write_text(json.dumps({"lr": lr}))
        (self.folder / "src" / "toy" / "__init__.py").write_text(LIBRARY.format(loss=loss))
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", subject)
        return self.git("rev-parse", "HEAD")


def _loss_at(number: int) -> str:
    if number == BROKEN:
        return "("
    loss = SAME_LOSS if number >= HARMLESS else LOSS
    return f"1.001 * {loss}" if number >= PLANTED else loss


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        repository = Repository(Path(scratch, "toy"))
        commits = [repository.commit(f"Change {number}", loss=_loss_at(number)) for number in range(COMMITS)]
        command = [sys.executable, str(paths.PACKAGE.parent / "launch.py"), "bisect", "--repo", "."]
        command += ["--good", commits[0], "--bad", commits[-1], "+experiment=script", "recipe.path=train.py"]
        for name in ("first", "again"):
            began = time.monotonic()
            folders = f"output_dir={scratch}/{name}", f"cache_dir={scratch}/cache"
            subprocess.run([*command, *folders], cwd=repository.folder, check=True, stdout=sys.stderr)
            found = json.loads(Path(scratch, name, "bisect.json").read_text())
            verdicts = ", ".join(entry["verdict"] for entry in found["tried"])
            print(
                f"{name}: found commit {commits.index(found['first_bad'])}, and {PLANTED} was planted, "
                f"in {len(found['tried'])} tries ({verdicts}) and {time.monotonic() - began:.0f} s"
            )


if __name__ == "__main__":
    main()
