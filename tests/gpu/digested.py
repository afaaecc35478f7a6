"""The Trainer recipe, which then writes a digest of every bit of its weights."""

import hashlib
import sys
from pathlib import Path

DIGEST = "weights.sha256"


def main():
    sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "recipes"))
    import trainer as recipe

    build, built = recipe.build_trainer, []

    def build_and_keep(job):
        built.append((job, build(job)))
        return built[0][1]

    recipe.build_trainer = build_and_keep
    recipe.main()
    job, trainer = built[0]
    digest = hashlib.sha256()
    for weight in trainer.model.parameters():
        digest.update(weight.detach().float().cpu().numpy().tobytes())
    job.output_dir.mkdir(exist_ok=True)
    (job.output_dir / DIGEST).write_text(digest.hexdigest())


if __name__ == "__main__":
    main()
