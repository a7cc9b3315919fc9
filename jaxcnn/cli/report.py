from typing import Any

from jaxcnn import terminal
from jaxcnn.cli.custom_module import Module, load_run
from jaxcnn.cli.data_flags import with_data_options
from jaxcnn.cli.flags import RunData, RunPath


@with_data_options
def report(
    run_path: RunPath, data: RunData = None, module: Module = None, *, data_options: dict[str, Any]
) -> None:
    """Write RUN/report.html, with scores, learning curves, misclassifications and feature maps."""
    from jaxcnn.analysis.report import write_report
    from jaxcnn.evaluation.run_data import load_run_data

    run = load_run(run_path, module)
    dataset = load_run_data(run, data, **data_options) if data or data_options else None
    terminal.print_line(write_report(run, dataset))
