"""Writes a result's four files."""

from orchestrator.engine.result import Result
from orchestrator.record import files
from orchestrator.report.document import to_document
from orchestrator.store import output


def publish(result: Result) -> None:
    """`result.json` comes last: it is what says that a launch has ended."""
    from orchestrator.report.junit import to_junit
    from orchestrator.report.markdown import to_markdown
    from orchestrator.report.page import to_html

    document = to_document(result)
    files.write_bytes(result.folder / output.JUNIT, to_junit(document))
    for name, text in ((output.SUMMARY, to_markdown(document)), (output.REPORT, to_html(result, document))):
        files.write_bytes(result.folder / name, text.encode(errors="replace"))
    files.write_json(result.folder / output.RESULT, document)
