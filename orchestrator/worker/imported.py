"""Which code a rank really imported, by its content, so that two environments can be told apart."""

import hashlib
import sys
from pathlib import Path

from orchestrator.record.observed import ImportedPackage

_OWN = ("orchestrator", "sitecustomize", "usercustomize")


def _digest(root: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(root.rglob("*")) if root.is_dir() else [root]:
        if path.suffix in (".py", ".so", ".pyd", ".dylib") and path.is_file():
            size = path.stat().st_size
            with path.open("rb") as file:  # of a huge compiled library, the size and the start, with its build id
                digest.update(f"{path.relative_to(root)} {size} ".encode(errors="replace") + file.read(2**22))
    return digest.hexdigest()[:16]


def imported_packages() -> dict[str, ImportedPackage]:
    found = {}
    for name, module in sorted(sys.modules.items()):
        members = getattr(module, "__dict__", {})
        if "." in name or name.startswith("_") or name in sys.stdlib_module_names or name in _OWN:
            continue
        if place := next(iter(members.get("__path__") or ()), members.get("__file__")):
            version = getattr(module, "__version__", None)
            version = str(version) if isinstance(version, str) else ""
            found[name] = ImportedPackage(version=version, path=str(place), digest=_digest(Path(place)))
    return found
