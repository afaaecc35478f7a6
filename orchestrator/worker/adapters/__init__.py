"""How each framework holds a model's weights and gradients."""

from orchestrator.worker.adapters.adapter import Adapter
from orchestrator.worker.adapters.ddp import Ddp
from orchestrator.worker.adapters.dtensor import DTensors
from orchestrator.worker.adapters.float8_layers import Float8
from orchestrator.worker.adapters.fsdp1 import Fsdp1
from orchestrator.worker.adapters.fsdp2 import Fsdp2
from orchestrator.worker.adapters.megatron import Megatron
from orchestrator.worker.adapters.plain import Wrappers
from orchestrator.worker.adapters.zero import Zero

# Where two describe the same fact, the later one wins.
ADAPTERS: tuple[Adapter, ...] = (Wrappers(), DTensors(), Ddp(), Fsdp1(), Fsdp2(), Float8(), Zero(), Megatron())
