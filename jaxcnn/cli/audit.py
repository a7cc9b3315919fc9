import json
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxcnn import terminal
from jaxcnn.cli.data_flags import Data, with_data_options
from jaxcnn.cli.flags import AsJson

_MAX_PRINTED_ISSUES = 10


@with_data_options
def audit(
    source: Data,
    out: Annotated[
        Path, typer.Option(metavar="HTML", help="The HTML output. A CSV file is written beside it.")
    ] = Path("audit.html"),
    weights: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="The feature extractor's weights, as for train.")
    ] = None,
    as_json: AsJson = False,
    *,
    data_options: dict[str, Any],
) -> None:
    """List likely label errors, near-duplicates and outliers. The dataset is not modified."""
    from jaxcnn import auditing, cache_programs
    from jaxcnn.auditing.findings import MODEL_LABELED, resolve_output_paths

    resolve_output_paths(out)  # rejects an output path that is in use, before the slow part
    cache_programs()
    findings = auditing.audit(source, weights, **data_options)
    html_path, csv_path = findings.save(out)
    if as_json:
        print(json.dumps(findings.to_json()))
    else:
        rows = [
            (example.file, example.label, suggestion, f"{probability:.1%}")
            for example, suggestion, probability in findings.label_issues[:_MAX_PRINTED_ISSUES]
        ]
        if rows:
            headings = ["file", "label", f"suggested ({MODEL_LABELED})", "probability"]
            terminal.print_table(terminal.format_table(headings, rows, text_columns=3))
        terminal.stdout.print(repr(findings))
    terminal.log_info(f"Wrote {html_path} and {csv_path}")
