"""The script that `accelerate launch` starts: `entry.py SPEC FOLDER` is a rank, `entry.py --serve` a fork server.

twinrun need not be installed where this runs. The package is loaded by its path, and not through
`sys.path`, so that the launcher's other libraries cannot shadow this environment's own.
"""

import importlib.util
import sys
from pathlib import Path


def load_package() -> None:
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    spec = importlib.util.spec_from_file_location("orchestrator", here.parent / "__init__.py")
    assert spec and spec.loader
    sys.modules["orchestrator"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["orchestrator"])


if __name__ == "__main__":
    load_package()
    if sys.argv[1] == "--serve":
        from orchestrator.worker.server import serve

        sys.exit(serve(sys.argv[2]))
    from orchestrator.worker.hash_seeds import restart_with_own_seed

    restart_with_own_seed()
    from orchestrator.worker.rank import run_rank

    sys.exit(run_rank(Path(sys.argv[1]), Path(sys.argv[2])))
