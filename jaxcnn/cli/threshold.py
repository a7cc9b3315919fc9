import dataclasses
import json
from typing import Annotated

import typer

import jaxcnn
from jaxcnn import terminal
from jaxcnn.cli.custom_module import Module, load_run
from jaxcnn.cli.flags import AsJson, RunData, RunPath
from jaxcnn.errors import InputError


def threshold(
    run_path: RunPath,
    label: Annotated[str, typer.Argument(metavar="CLASS", help="A class name.")],
    recall: Annotated[float | None, typer.Option(help="Target recall of the class, such as 0.95.")] = None,
    precision: Annotated[float | None, typer.Option(help="Target precision of the class.")] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Remove the class's threshold.")] = False,
    data: RunData = None,
    as_json: AsJson = False,
    module: Module = None,
) -> None:
    """Set a class's decision threshold for predict, evaluate and export. It never uses the test split."""
    if [recall is not None, precision is not None, clear].count(True) != 1:
        raise InputError("Pass exactly one of --recall, --precision and --clear.")

    from jaxcnn.evaluation import thresholds

    run = load_run(run_path, module)
    if clear:
        jaxcnn.clear_threshold(run, label, data=data)
        terminal.log_info(f"{label} is predicted as it was after training.")
        return
    updated_run = jaxcnn.set_threshold(run, label, recall=recall, precision=precision, data=data)
    operating_point = updated_run.operating_points[-1]
    if as_json:
        print(json.dumps(dataclasses.asdict(operating_point)))
    else:
        terminal.print_message(thresholds.describe_operating_point(run, operating_point))
