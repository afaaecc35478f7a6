"""Writes a result's four files. One that cannot be written costs neither the others nor the verdict."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

from orchestrator.engine.result import Result
from orchestrator.record import files
from orchestrator.report.bisection import Bisection
from orchestrator.report.console import make_console
from orchestrator.report.document import to_document
from orchestrator.report.words import Document
from orchestrator.store import output


@contextlib.contextmanager
def _writing(result: Result, name: str) -> Iterator[None]:
    """Turns any failure into a line that says which file is missing."""
    try:
        yield
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else f"{type(error).__name__}: {error}"
        line = f"{result.folder / name} could not be written ({cause}). The verdict stands."
        with contextlib.suppress(OSError):  # the output may go to the same full disk
            make_console().print(line, soft_wrap=True)


def _write_reports(result: Result, document: Document) -> None:
    with _writing(result, output.JUNIT):
        from orchestrator.report.junit import to_junit

        files.write_bytes(result.folder / output.JUNIT, to_junit(document))
    with _writing(result, output.SUMMARY):
        from orchestrator.report.markdown import to_markdown

        files.write_bytes(result.folder / output.SUMMARY, to_markdown(document).encode(errors="replace"))
    with _writing(result, output.REPORT):
        from orchestrator.report.page import to_html

        files.write_bytes(result.folder / output.REPORT, to_html(result, document).encode(errors="replace"))


def publish(result: Result) -> None:
    """`result.json` takes its room on the disk first, and its name last, since that says that a launch has ended."""
    unnamed = result.folder / f".{output.RESULT}.{os.getpid()}"
    with _writing(result, output.RESULT):
        document = to_document(result)
        try:
            files.write_json(unnamed, document)
        finally:
            _write_reports(result, document)
        unnamed.replace(result.folder / output.RESULT)


def publish_bisection(bisection: Bisection, shown: Result | None, folder: Path) -> None:
    """Writes the bisection's page, which ends with the result of one try."""
    if shown is None:
        return
    with _writing(dataclasses.replace(shown, folder=folder), output.REPORT):
        from orchestrator.report.page import to_html

        page = to_html(shown, to_document(shown), shown.plan.secrets().hide(bisection))
        files.write_bytes(folder / output.REPORT, page.encode(errors="replace"))
