import json
from typing import Any

import jaxcnn
from jaxcnn import terminal
from jaxcnn.cli.custom_module import Module, load_run
from jaxcnn.cli.data_flags import Data, with_data_options
from jaxcnn.cli.flags import AsCsv, AsJson, RunPath
from jaxcnn.errors import InputError


@with_data_options
def evaluate(
    run_path: RunPath,
    source: Data,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
    module: Module = None,
    *,
    data_options: dict[str, Any],
) -> None:
    """Evaluate a run on DATA's test split, else its validation split, else out of fold, else all of it."""
    if as_json and as_csv:
        raise InputError("Pass either --json or --csv, not both.")

    from jaxcnn.analysis import csv_format

    run = load_run(run_path, module)
    scores = jaxcnn.evaluate(run, source, **data_options)
    if run.averaging:
        terminal.log_info(f"These scores use {' and '.join(run.averaging)}.")
    if as_json:
        print(json.dumps(scores.to_json()))
    elif as_csv:
        terminal.print_utf8(csv_format.format_scores(scores))
        terminal.log_info(repr(scores))
    else:
        scores.show()
