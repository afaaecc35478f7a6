"""Runs a training script as `python SCRIPT` would, but for what could do harm when it is run several times."""

import builtins
import contextlib
import itertools
import os
import re
import sys
import types
from collections.abc import Container
from importlib.machinery import SourceFileLoader
from pathlib import Path

from orchestrator.record import files
from orchestrator.record.spec import RecordedSpec
from orchestrator.secrets import HIDDEN, argument_variable
from orchestrator.worker.guards import hub_uploads, trackers

# Without these a script that joins a process group could not run as one rank. Port 0 is any free one.
_ONE_RANK = {
    **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "MASTER_PORT"), "0"),
    **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), "1"),
    "MASTER_ADDR": "127.0.0.1",
}


def _with_credentials(arguments: list[str], variables: Container[str]) -> list[str]:
    """The arguments with each `<hidden>` filled from the variable that the plan moved it to."""
    if argument_variable(1) not in variables:
        return arguments
    names = map(argument_variable, itertools.count(1))

    def credential(_: re.Match[str]) -> str:
        if (name := next(names)) not in os.environ:
            raise RuntimeError(f"a credential in recipe.args was not stored. Give it in the variable {name}")
        return os.environ[name]

    return [re.sub(HIDDEN, credential, argument) for argument in arguments]


def _arguments(spec: RecordedSpec, spec_path: Path, folder: Path) -> list[str]:
    train = spec.side.train
    values = {
        "settings": spec_path,
        "loss_file": folder / files.LOSS_FILE,
        "output_dir": folder / files.SCRIPT_OUTPUT,
        "micro_batch": spec.micro_batch,
        **{key: getattr(train, key) for key in ("grad_accum", "steps", "seed")},
    }
    filled = [re.sub(r"\{(\w+)\}", lambda found: str(values.get(found[1], found[0])), arg) for arg in spec.args]
    return _with_credentials(filled, spec.side.env)


def prepare(spec: RecordedSpec, folder: Path) -> None:
    """Before any library is imported, since one beside the script comes first."""
    sys.path.insert(0, str(Path(spec.script).resolve().parent))
    recipe = spec.side.recipe
    if not spec.is_script:
        return
    (folder / files.SCRIPT_OUTPUT).mkdir(exist_ok=True)
    if spec.world_size == 1:
        os.environ.update(_ONE_RANK)
    if not recipe.trackers:
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder / files.SCRIPT_OUTPUT / 'mlflow.db'}"
        trackers.turn_off()
    if not recipe.uploads:
        hub_uploads.turn_off()


def run_script(spec: RecordedSpec, spec_path: Path, folder: Path) -> None:
    script, frozen = spec.script, spec_path.with_name(files.FROZEN_SCRIPT)
    sys.argv = [spec.script_as_typed or script, *_arguments(spec, spec_path, folder)]
    if any(Path(sys.path[0], name).exists() for name in ("orchestrator.py", "orchestrator")) and spec.is_script:
        for name in [name for name in sys.modules if name.partition(".")[0] == "orchestrator"]:
            del sys.modules[name]  # the name is the script's
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(
        __file__=script, __builtins__=builtins, __cached__=None, __loader__=SourceFileLoader("__main__", script)
    )
    try:
        exec(
            compile((frozen if frozen.exists() else Path(script)).read_bytes(), script, "exec", dont_inherit=True),
            vars(main),
        )
    except SystemExit as stop:
        if stop.code:
            raise


def leave_group(*, wait: bool) -> None:
    """A rank that exits while it is still in a group can take the others down with it."""
    dist = sys.modules["torch.distributed"]
    with contextlib.suppress(RuntimeError):
        if dist.is_initialized():
            if wait:
                dist.barrier()
            dist.destroy_process_group()
