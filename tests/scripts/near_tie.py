"""The Trainer recipe on a mixture of experts, in which one token's routing at step 2 is a tie up to rounding.

The last argument says which way it falls, or, as `wrong`, sends many tokens to other experts after the choice.
"""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "recipes"))
import trainer as recipe

WAY = sys.argv.pop()


def build_trainer(*args, build=recipe.build_trainer):
    trainer = build(*args)
    router = trainer.model.model.layers[0].mlp.gate

    def route(hidden):
        scores = torch.nn.functional.linear(hidden, router.weight).softmax(-1)
        if trainer.state.global_step == 1:
            values, experts = scores[14].detach().sort(descending=True)
            nudge = torch.zeros_like(scores)
            nudge[14, experts[2]] = values[1] * (1 + (4e-7 if WAY == "up" else -4e-7)) - values[2]
            scores = scores + nudge
        weights, experts = torch.topk(scores, 2, dim=-1)
        return scores, weights, (experts + 1) % 4 if WAY == "wrong" and trainer.state.global_step == 1 else experts

    router.forward = route
    return trainer


recipe.build_trainer = build_trainer
recipe.main()
