"""Groups the pairs that did not pass by their cause, whatever their model and its sizes."""

import re

from orchestrator.report.words import Document, fault_of

_NUMBER = re.compile(r"(?<![\w=])[-+]?\d[\d,]*(\.\d+)?(e[-+]?\d+)?%?")
_DOTTED_NAME = re.compile(r"\b(?!(parallelism|train|fsdp|checkpoint|recipe)\.)[a-z_]\w*(\.\w+)+(?![\w=])")
_CLASS = re.compile(r"\b[A-Z]\w*(For[A-Z]\w+|Model|Config|Layer|Block)\b")
_DETAILS = {
    r"likely cause: .+": r"\g<0>",
    r"about \d+ times too (large|small)": r"\g<0>",
    r"the baseline's, which is (.+)": r"off by a factor of \1",
}
_URGENCY = ("fail", "error", "skipped")


def _in_general(text: str, pair: Document) -> str:
    """The text without the model's name, its tensors' names, or any figure."""
    if model := pair["axes"].get("model.type"):
        text = re.sub(rf"(?<![\w-]){re.escape(model)}(?![\w-])", "MODEL", text)
    return _NUMBER.sub("N", _CLASS.sub("CLASS", _DOTTED_NAME.sub("NAME", text)))


def _detail(diagnosis: str) -> str:
    """What sets this failure apart from others in the same quantity, with its separator; or nothing."""
    for pattern, words in _DETAILS.items():
        if found := re.search(pattern, diagnosis):
            return f"; {found.expand(words)}"
    return ""


def _cause(pair: Document) -> str:
    if first := pair["first_divergence"]:
        when = "step 1" if first["step"] == 1 else "a later step"
        return f"first differs at {when}, in {first['quantity']}" + _detail("\n".join(pair["diagnosis"]))
    fault = fault_of(pair)
    return _in_general(fault[1]["message"] if fault else pair["reason"], pair)


def causes(pairs: list[Document]) -> list[Document]:
    """Each has its `verdict`, its `cause` and the names of its `pairs`. The gravest and most common come first."""
    groups: dict[tuple[str, str], list[str]] = {}
    for pair in pairs:
        if pair["verdict"] in _URGENCY:
            groups.setdefault((pair["verdict"], _cause(pair)), []).append(pair["name"])
    ordered = sorted(groups, key=lambda key: (_URGENCY.index(key[0]), -len(groups[key])))
    return [{"verdict": verdict, "cause": cause, "pairs": groups[verdict, cause]} for verdict, cause in ordered]
