"""Every config key, with its type and default. docs/config.md describes them."""

import dataclasses
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _text(value: Any) -> Any:
    """YAML reads `1` and `true` as a number and a flag; an argument or a variable is text all the same."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def _short_name(value: Any) -> Any:
    """torch's and accelerate's own names for FSDP's options are understood too."""
    if not isinstance(value, str):
        return value
    name = value.lower().replace("-", "_").removesuffix("_state_dict")
    return _TORCH_NAMES.get(name, name)


_TORCH_NAMES = {
    "full_shard": "full",
    "shard_grad_op": "gradient_only",
    "no_shard": "none",
    "hybrid_shard": "hybrid",
    "transformer_based_wrap": "class",
    "size_based_wrap": "size",
    "no_wrap": "none",
}
AnyCase = BeforeValidator(_lower)
TorchName = BeforeValidator(_short_name)
Precision = Annotated[Literal["fp32", "bf16", "fp16"], AnyCase]
Text = Annotated[str, BeforeValidator(_text)]
Size = Annotated[int, BeforeValidator(_not_bool), Field(ge=1, lt=2**31)]
Count = Annotated[int, BeforeValidator(_not_bool), Field(ge=0, lt=2**31)]
Positive = Annotated[float, BeforeValidator(_not_bool), Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, BeforeValidator(_not_bool), Field(ge=0, allow_inf_nan=False)]
Level = Literal["exact", "rounding", "approximate"]
# In causal order: within a step, each can only be spoiled by those before it.
Quantity = Literal["checkpoint", "weights", "batch", "forward", "loss", "gradient", "clipping", "grad_norm", "update"]
CheckName = Literal["weights", "batch", "outputs", "loss", "gradients", "grad_norm", "clipping", "updates", "replicas"]


class Section:
    __pydantic_config__ = ConfigDict(extra="forbid")


@dataclass(frozen=True, kw_only=True)
class Parallelism(Section):
    dp_replicate: Size = 1
    dp_shard: Size = 1
    tp: Size = 1
    cp: Size = 1
    ep: Size = 1
    cp_comm: Annotated[Literal["alltoall", "allgather"], AnyCase] = "alltoall"
    tp_layers: list[Text] | None = None
    fp8: bool = False
    fp8_scaling: Annotated[Literal["tensorwise", "rowwise"], AnyCase] = "tensorwise"
    fp8_all_gather: bool = False

    @property
    def data_ranks(self) -> int:
        """How many ranks hold different rows of a batch."""
        return self.dp_replicate * self.dp_shard

    @property
    def world_size(self) -> int:
        """Experts are spread over the dp_shard and tp ranks; with neither, ep has ranks of its own."""
        own_ranks = self.ep if self.dp_shard * self.tp == 1 else 1
        return self.data_ranks * self.tp * self.cp * own_ranks


@dataclass(frozen=True, kw_only=True)
class MixedPrecision(Section):
    param: Precision | None = None
    reduce: Precision | None = None
    buffer: Precision | None = None


@dataclass(frozen=True, kw_only=True)
class Fsdp(Section):
    version: Literal[1, 2] | None = None
    sharding: Annotated[Literal["full", "gradient_only", "none", "hybrid"] | None, TorchName] = None
    reshard_after_forward: bool | None = None
    wrap: Annotated[Literal["class", "size", "none"], TorchName] = "class"
    wrap_classes: list[Text] | None = None
    wrap_min_params: Size | None = None
    use_orig_params: bool | None = None
    offload: bool = False
    mixed_precision: MixedPrecision = MixedPrecision()
    state_dict_type: Annotated[Literal["sharded", "full"], TorchName] = "sharded"


@dataclass(frozen=True, kw_only=True)
class Layout(Section):
    parallelism: Parallelism = Parallelism()
    fsdp: Fsdp = Fsdp()


@dataclass(frozen=True, kw_only=True)
class Checkpoint(Section):
    at: list[Size] = field(default_factory=list)
    saved_by: Layout | None = None
    audit: bool = False


@dataclass(frozen=True, kw_only=True)
class Train(Section):
    steps: Size = 10
    global_batch: Size = 8
    grad_accum: Size = 1
    seq_len: Annotated[Size, Field(ge=4)] = 64
    precision: Precision = "fp32"
    seed: Count = 0
    optimizer: Annotated[Literal["adamw", "sgd"], AnyCase] = "adamw"
    lr: Positive = 1e-4
    warmup: Count = 0
    clip_norm: NonNegative | None = 1.0
    clip_value: Positive | None = None
    sync_each_micro_batch: bool = False
    activation_checkpointing: bool = False
    checkpoint_classes: list[Text] | None = None
    optimizer_in_backward: bool = False
    compile: bool = False
    compile_from_step: Size = 1
    compile_backend: Literal["inductor", "aot_eager"] = "inductor"
    process_group_timeout: Size | None = None
    args: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Model(Section):
    path: Text | None = None
    config: dict[str, Any] = field(default_factory=dict)
    overrides: dict[str, Any] = field(default_factory=dict)
    attention: Annotated[
        Literal["sdpa", "eager", "flex_attention", "flash_attention_2", "flash_attention_3"], AnyCase
    ] = "sdpa"
    dtype: Annotated[Literal["fp32", "bf16"], AnyCase] = "fp32"


@dataclass(frozen=True, kw_only=True)
class Data(Section):
    path: Text | None = None
    padding: Annotated[Literal["right", "left"], AnyCase] = "right"
    packing: bool = False
    rows: Size | None = None


@dataclass(frozen=True, kw_only=True)
class Recipe(Section):
    name: Literal["trainer", "loop", "script"] = "trainer"
    path: Text | None = None
    args: list[Text] | Text = field(default_factory=list)
    rename: dict[Text, Text] = field(default_factory=dict)
    # From here on, for recipe=script only.
    accelerate_config: Text | None = None
    trackers: bool = False
    uploads: bool = False
    resumes: bool = False


@dataclass(frozen=True, kw_only=True)
class Side(Layout):
    """All that `baseline.KEY` and `candidate.KEY` can set."""

    train: Train = field(default_factory=Train)
    model: Model = field(default_factory=Model)
    data: Data = Data()
    recipe: Recipe = field(default_factory=Recipe)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    python: Text | None = None
    env: dict[str, Text] = field(default_factory=dict)

    @property
    def micro_batch(self) -> int:
        return self.train.global_batch // (self.parallelism.data_ranks * self.train.grad_accum)


@dataclass(frozen=True, kw_only=True)
class Tolerance(Section):
    rtol: NonNegative | None = None
    atol: NonNegative | None = None


@dataclass(frozen=True, kw_only=True)
class Noise(Section):
    runs: Annotated[Size, Field(le=100)] = 2
    margin: Annotated[Positive, Field(ge=1)] | None = None


@dataclass(frozen=True, kw_only=True)
class Sqnr(Section):
    outputs: NonNegative = 15.0
    weights: NonNegative = 15.0
    gradients: NonNegative = 10.0
    updates: NonNegative = 3.0


@dataclass(frozen=True, kw_only=True)
class Bounds(Section):
    min: NonNegative | None = None
    max: NonNegative | None = None


@dataclass(frozen=True, kw_only=True)
class Checks(Section):
    level: Annotated[Level | None, AnyCase] = None
    loss: Tolerance = Tolerance()
    grad_norm: Tolerance = Tolerance()
    noise: Noise = Noise()
    sqnr: Sqnr = Sqnr()
    memory_saving: Bounds = Bounds()
    require: list[CheckName] = field(default_factory=lambda: ["gradients"])
    sensitivity: Positive | None = None
    probe: bool = True


@dataclass(frozen=True, kw_only=True)
class Launcher(Section):
    name: Literal["local", "slurm"] = "local"
    start: Annotated[Literal["warm", "cold"] | None, AnyCase] = None
    timeout: Positive = 3600.0
    hang_timeout: Positive = 600.0
    retries: Count = 2
    threads: Size = 1
    cores: Size | None = None
    memory_gb: Positive | None = None
    # From here on, for SLURM only.
    partition: Text | None = None
    account: Text | None = None
    qos: Text | None = None
    constraint: Text | None = None
    time: Text | None = "60"
    mem: Text | None = None
    ranks_per_node: Size | None = None
    gpus_per_node: Count | None = None
    gpu_type: Text | None = None
    cpus_per_rank: Size | None = None
    setup: list[Text] = field(default_factory=list)
    srun_args: list[Text] = field(default_factory=list)
    sbatch: dict[str, Any] = field(default_factory=dict)
    controller: dict[str, Any] = field(default_factory=dict)
    max_jobs: Size = 100
    array_limit: Size | None = None
    pack: bool = False
    in_allocation: bool = False
    detach: bool = False
    poll: Positive = 15.0
    queue_timeout: Positive = 72 * 3600.0
    file_timeout: NonNegative = 60.0


_LAUNCHER_KEYS = [key.name for key in dataclasses.fields(Launcher)]
SLURM_KEYS = _LAUNCHER_KEYS[_LAUNCHER_KEYS.index("partition") :]


@dataclass(frozen=True, kw_only=True)
class Estimating(Section):
    device_gb: Positive | None = None
    refuse: bool = True
    # From here on, for the `estimate` command only.
    devices: Annotated[Size, Field(le=2**20)] | None = None
    modules: bool = False
    accounting: Annotated[Literal["twinrun", "megatron"], AnyCase] = "twinrun"
    # From here on, for Megatron's accounting only.
    micro_batch: Size = 1
    pp: Annotated[Size, Field(le=4096)] = 1
    vpp: Size = 1
    etp: Size | None = None
    sequence_parallel: bool = True
    distributed_optimizer: bool = True
    recompute: Annotated[Literal["none", "selective", "block", "uniform"], AnyCase] = "none"
    recompute_layers: Size = 1
    recompute_modules: list[
        Literal["core_attn", "mlp", "moe", "moe_act", "layernorm", "mla_up_proj", "shared_experts"]
    ] = field(default_factory=lambda: ["core_attn"])
    vocab_multiple: Size = 128
    first_stage_layers: Size | None = None
    last_stage_layers: Size | None = None


@dataclass(frozen=True, kw_only=True)
class KnownFailure(Section):
    reason: Text | None = None
    quantity: Quantity | None = None
    step: Size = 1
    tensor: Text = "*"
    pairs: Text = "*"


@dataclass(frozen=True, kw_only=True)
class Golden(Section):
    dir: Text | None = None
    update: bool = False


@dataclass(frozen=True, kw_only=True)
class History(Section):
    name: Text | None = None
    keep: Size = 14
    every_hours: Positive = 24.0
    on_change: list[Text] | Text = field(default_factory=list)
    max_slowdown: Annotated[Positive, Field(ge=1)] | None = None
    max_memory_growth: Annotated[Positive, Field(ge=1)] | None = None


@dataclass(frozen=True, kw_only=True)
class Config(Side):
    """One point of a launch. The keys of `Side` describe both sides; `baseline` and `candidate` overlay them."""

    description: Text = ""
    baseline: dict[str, Any] = field(default_factory=dict)
    candidate: dict[str, Any] = field(default_factory=dict)
    cases: dict[Text, dict[str, Any]] = field(default_factory=dict)
    grid: dict[str, Any] = field(default_factory=dict)
    device: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = "auto"
    cpu_bridge: bool = True
    copy_weights: bool = False
    checks: Checks = field(default_factory=Checks)
    estimate: Estimating = field(default_factory=Estimating)
    known_failure: KnownFailure = KnownFailure()
    golden: Golden = Golden()
    history_dir: Text | None = None
    history: History = field(default_factory=History)
    launcher: Launcher = field(default_factory=Launcher)
    output_dir: Text | None = None
    cache: bool | None = None  # by default, all but scripts
    cache_dir: Text | None = None
    cache_max_gb: Positive = 5.0
    max_pairs: Size = 10_000


SIDE_KEYS = tuple(key.name for key in dataclasses.fields(Side))
SIDES = ("baseline", "candidate")
# These hold for a whole launch, so a sweep cannot vary them.
LAUNCH_SETTINGS = (
    *("launcher", "output_dir", "cache", "cache_dir", "cache_max_gb", "max_pairs"),
    *("golden", "history", "history_dir"),
)
LAUNCH_KEYS = (*LAUNCH_SETTINGS, "grid", "cases")


@dataclass(frozen=True, kw_only=True)
class Point:
    """One pair as the user asked for it."""

    axes: dict[str, Any]  # the swept keys, with their values here
    case: str | None
    config: Config
    baseline: Side
    candidate: Side
    stated: tuple[frozenset[str], ...]  # for each side, the keys that the user set, with those of `estimate`
    overrides: tuple[str, ...]  # the command line that runs this point alone
    group: str = ""  # its entry in a suite


@dataclass(frozen=True, kw_only=True)
class Request:
    """A whole launch as the user asked for it."""

    name: str
    points: tuple[Point, ...]
    document: dict[str, Any]  # the composed config, with every swept key under `grid`
    program: tuple[str, ...] = ("twinrun",)  # the start of any command that repeats a part of it

    @property
    def config(self) -> Config:
        """For the keys that hold for the whole launch."""
        return self.points[0].config
