"""Where twinrun's own files are, in a checkout and in an installed wheel."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
_ROOT = PACKAGE if (PACKAGE / "conf").is_dir() else PACKAGE.parent
CONF = _ROOT / "conf"
RECIPES = _ROOT / "recipes"
WORKER_ENTRY = PACKAGE / "worker" / "entry.py"
