"""What transformers declares about an architecture, read from its source without importing it."""

import ast
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.errors import UsageError, suggest
from orchestrator.plan.interpreter import Interpreter


@dataclass(frozen=True)
class Architecture:
    module: str  # the package under `transformers.models`
    fields: frozenset[str]  # of its config
    defaults: dict[str, Any]
    has_self_attn: bool  # accelerate's context parallelism finds attention layers by that name

    def has_plan(self, axis: str) -> bool:
        return f"base_model_{axis}_plan" in self.fields


def _assignments(node: ast.ClassDef) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for item in node.body:
        if isinstance(item, ast.Assign | ast.AnnAssign):
            name = ast.unparse(item.target if isinstance(item, ast.AnnAssign) else item.targets[0])
            found[name] = item.value.value if isinstance(item.value, ast.Constant) else None
        elif isinstance(item, ast.FunctionDef) and item.name == "__init__":
            found |= dict.fromkeys(argument.arg for argument in item.args.args[1:])
    return found


def find_architecture(interpreter: Interpreter, model_type: Any) -> Architecture:
    if not isinstance(model_type, str):
        raise UsageError("The model's config has no model_type. Choose a preset (model=tiny_llama) or set model.path.")
    models = Path(interpreter.packages["transformers"]).parent / "models"
    likely = models.glob(f"{re.sub(r'[^a-z0-9]', '_', model_type)}/configuration_*.py")
    declaration = re.compile(rf"model_type = .{re.escape(model_type)}.$", re.MULTILINE)
    for group in (likely, models.glob("*/configuration_*.py")):
        for file in group:
            if declaration.search(source := file.read_text(encoding="utf-8")):
                classes = (_assignments(node) for node in ast.parse(source).body if isinstance(node, ast.ClassDef))
                fields = next(found for found in classes if found.get("model_type") == model_type)
                named = any(b"self.self_attn" in code.read_bytes() for code in file.parent.glob("modeling_*.py"))
                return Architecture(file.parent.name, frozenset(fields), fields, named)
    known = (path.name for path in models.iterdir() if path.is_dir())
    hint = suggest(model_type, known)
    raise UsageError(
        f"The installed transformers has no model_type {model_type!r}. {hint if '?' in hint else ''}".strip()
    )
