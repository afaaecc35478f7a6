"""The pairs of `networks.py`. All candidates of one network and training share a baseline."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.faults.cases import DDP, FSDP, Case, Fault
from orchestrator.config.overrides import format_value

NETWORKS = ("mlp", "pooling", "groupnorm", "lstm", "encoder-decoder")
_CONVOLUTIONAL = ("pooling", "groupnorm")
_TWO, _FOUR = "candidate.train.grad_accum=2", "candidate.train.grad_accum=4"

# A candidate's arguments and its keys.
_CANDIDATES = {
    "ddp": ("--reduce ddp", DDP),
    "ddp-accumulated": ("--reduce ddp", (*DDP, _TWO)),
    "fsdp": ("--reduce fsdp", FSDP),
    "fsdp-accumulated": ("--reduce fsdp", (*FSDP, _TWO)),
    "by-hand": ("--reduce by-hand", DDP),
    "by-hand-accumulated": ("--reduce by-hand", (*DDP, _FOUR)),
    "accumulated-2": ("", (_TWO,)),
    "accumulated-4": ("", (_FOUR,)),
    "fused": ("--fused", ()),
}
_CHANNELS_LAST = {
    "channels-last": ("--channels-last", ()),
    "channels-last-ddp": ("--channels-last --reduce ddp", DDP),
}


@dataclass(frozen=True)
class _Training:
    optimizer: str
    lr: float
    steps: int
    precision: str = "fp32"


def _trainings(network: str, seed: int) -> Iterator[_Training]:
    """Over three seeds in a row, each network has one run of 200 steps."""
    longest = (_Training("adamw", 1e-2, 200), _Training("sgd", 1e-2, 50), _Training("adamw", 3e-3, 40))
    yield _Training("adamw", 1e-3, 10)
    yield _Training("adamw", 1e-2, 20)
    yield _Training("sgd", 1e-2, 10)
    yield longest[(seed + NETWORKS.index(network)) % len(longest)]
    if network != "lstm":  # whose bf16 kernel only some processors have
        yield _Training("adamw", 1e-3, 10, "bf16")


def _pairs(network: str, training: _Training, seed: int) -> Iterator[Case]:
    arguments = f"{network} --optimizer {training.optimizer} --lr {training.lr} --steps {training.steps} --seed {seed}"
    arguments += " --accumulate {grad_accum}" + (" --bf16" if training.precision == "bf16" else "")
    shared = (
        "+experiment=script",
        f"recipe.path={format_value(str(Path(__file__).with_name('networks.py')))}",
        f"recipe.args={format_value(arguments)}",
        "train.grad_accum=1",  # a baseline is another run where it is held to other keys
    )
    for name, (own, keys) in (_CANDIDATES | (_CHANNELS_LAST if network in _CONVOLUTIONAL else {})).items():
        label = f"{network} {training.optimizer} lr={training.lr} steps={training.steps} {name} {seed}"
        overrides = *shared, *keys, f"candidate.recipe.args={format_value(f'{arguments} {own}')}"
        yield Case(label, training.precision, overrides)


def script_cases(seed: int) -> Iterator[Case]:
    for network in NETWORKS:
        for training in _trainings(network, seed):
            yield from _pairs(network, training, seed)


def trained_fault_cases(seed: int) -> Iterator[Case]:
    """Faults that begin only once the weights are trained, in networks with ReLUs and in one without."""
    faults = {
        "confident_rows_lose_their_gradient": "gradient",
        "grown_logits_saturate": "loss",
        "grown_weights_are_capped": "update",
    }
    for network in ("mlp", "encoder-decoder", "lstm"):
        (correct,) = (
            case for case in _pairs(network, _Training("adamw", 1e-2, 80), seed) if " accumulated-2" in case.label
        )
        *shared, arguments = correct.overrides
        for name, quantity in faults.items():
            fault = Fault(name, (), quantity, step=None, script="planted_network.py")
            own = fault.overrides[0], f"{arguments[:-1]} {name}{arguments[-1]}"
            yield Case(f"{name} {network}", "fp32", (*shared, *own), fault)
