"""Either recipe, with the fault that the last argument names planted in a feature."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "recipes"))
import features
import loop
import loop_audit
import loop_checkpoint
import loop_sharding
import seal
import trainer

HOW = sys.argv.pop()
SETTINGS = json.loads(Path(sys.argv[sys.argv.index("--settings") + 1]).read_text())


def after(owner, name, action):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: (original(*args, **kwargs), action(*args))[0])


def before(owner, name, action):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: (action(*args), original(*args, **kwargs))[1])


def swap_shards(folder, state):
    shard = state.model.lm_head.weight.to_local().data
    shards = [shard.clone() for _ in range(dist.get_world_size())]
    dist.all_gather(shards, shard)
    shard.copy_(shards[dist.get_rank() ^ 1])


def flip_two_signs(folder, state):
    """These cancel in the hash."""
    state.model.lm_head.weight.to_local().data[0, [1, 3]] *= -1


def drop_moments(folder, state):
    for entry in state.optimizers[0].state.values():
        entry["exp_avg_sq"].zero_()


def cut_short(folder, settings):
    if not dist.is_initialized() or dist.get_rank() == 0:
        next(folder.glob("*.distcp")).write_bytes(b"")


def wrong_fp8_scale():
    utilities = importlib.import_module("torchao.float8.float8_utils")
    original = utilities.amax_to_scale
    utilities.amax_to_scale = lambda *args, **kwargs: 16 * original(*args, **kwargs)


def miscompile(model, classes, settings, step):
    for layer in features.modules_of(model, classes).values() if step == 1 else ():
        layer.compile(backend=lambda graph, inputs: lambda *args: [1.001 * out for out in graph(*args)])


def keep_gradients(self, optimizer):
    self.kept = [*getattr(self, "kept", [])[-200:], optimizer.param_groups[0]["params"][0].grad]


def no_clipping(parameters, limit, norm):
    original_clip(parameters, 1e9, norm)


def ignore_option(settings):
    settings["side"]["fsdp"]["offload"] = False


LOOPS = []
after(loop.Loop, "__init__", lambda state, job: LOOPS.append(state))
original_clip = torch.nn.utils.clip_grads_with_norm_
{
    "shards_swapped": lambda: after(loop_checkpoint, "load", swap_shards),
    "signs_flipped": lambda: after(loop_checkpoint, "load", flip_two_signs),
    "moments_dropped": lambda: after(loop_checkpoint, "load", drop_moments),
    "state_emptied": lambda: after(loop_checkpoint, "load", lambda _, state: state.optimizers[0].state.clear()),
    "nothing_to_save": lambda: before(loop.Job, "finish", lambda *_: LOOPS[0].optimizers[0].state.clear()),
    "position_lost": lambda: after(loop_checkpoint, "load", lambda _, state: setattr(state, "position", 0)),
    "scheduler_lost": lambda: setattr(torch.optim.lr_scheduler.LambdaLR, "load_state_dict", lambda *_: None),
    "checkpoint_cut": lambda: after(loop_checkpoint, "seal", cut_short),
    "checkpoint_gone": lambda: after(loop_checkpoint, "seal", lambda folder, _: shutil.rmtree(folder)),
    "save_fails": lambda: setattr(loop_checkpoint, "seal", lambda *_: seal.verify(Path("/nowhere"), {})),
    "state_dict_lies": lambda: setattr(loop_audit, "_own_state_dict", lambda model: {}),
    "wrong_fp8_scale": wrong_fp8_scale,
    "fp8_skipped": lambda: setattr(features, "convert_to_fp8", lambda *_: None),
    "miscompiled": lambda: setattr(features, "compile_layers", miscompile),
    "compile_skipped": lambda: setattr(features, "compile_layers", lambda *_: None),
    "gradients_kept": lambda: before(loop.Loop, "_apply", keep_gradients),
    "stepped_twice": lambda: before(loop.Loop, "_apply", lambda _, optimizer: optimizer.step()),
    "never_clips": lambda: setattr(torch.nn.utils, "clip_grads_with_norm_", no_clipping),
    "option_ignored": lambda: before(loop_sharding, "precision_policy", ignore_option),
    "heads_not_summed": lambda: setattr(loop_sharding, "_sum_gradients", lambda *_: None),
}[HOW]()
{"loop": loop, "trainer": trainer}[SETTINGS["side"]["recipe"]["name"]].main()
