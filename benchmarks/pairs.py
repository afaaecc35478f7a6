"""Launches any list of pairs as one plan."""

import dataclasses
from collections.abc import Mapping, Sequence

from orchestrator.commands.run import launch
from orchestrator.config.catalog import Catalog
from orchestrator.config.overrides import parse_overrides
from orchestrator.config.request import build_request
from orchestrator.engine.result import Result
from orchestrator.report.console import make_console


def launch_pairs(name: str, pairs: Mapping[str, Sequence[str]], shared: Sequence[str] = ()) -> Result:
    catalog = Catalog()
    requests = [build_request(parse_overrides([*own, *shared], multirun=False), catalog) for own in pairs.values()]
    points = tuple(
        dataclasses.replace(request.points[0], axes={"case": case})
        for case, request in zip(pairs, requests, strict=True)
    )
    result = launch(dataclasses.replace(requests[0], name=name, points=points), make_console())
    if result is None:
        raise SystemExit("A benchmark waits for its runs: leave launcher.detach out.")
    return result
