import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxcnn import terminal
from jaxcnn.cli.data_flags import Data, with_data_options

if TYPE_CHECKING:
    from jaxcnn.data import Inspection


@with_data_options
def inspect(
    source: Data,
    sheet: Annotated[
        Path | None,
        typer.Option(metavar="PNG", dir_okay=False, help="The contact sheet's path. Default: in the cache."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every affected file.")] = False,
    *,
    data_options: dict[str, Any],
) -> None:
    """Check a dataset before training, and save a contact sheet of the model's inputs."""
    from jaxcnn import data

    inspection = data.inspect(source, **data_options)
    sheet = inspection.save_sheet(sheet)
    if as_json:
        result: dict[str, Any] = inspection.to_json() | {"sheet": str(sheet)}
        for problem in result["problems"]:
            problem["message"] = terminal.rewrite_message(problem["message"])
        print(json.dumps(result, indent=2))
    else:
        _print_inspection(inspection, sheet)


def _print_inspection(inspection: "Inspection", sheet: Path) -> None:
    from jaxcnn.data.names import format_count, format_truncated_list

    dataset = inspection.dataset
    preprocessing = dataset.preprocessing
    sizes = [f"{size} ({count:,})" for size, count in inspection.sizes.items()]
    fields = {
        "Layout": dataset.layout,
        "Sizes": format_truncated_list(sizes, max_items=3),
        "Modes": ", ".join(f"{mode} ({count:,})" for mode, count in inspection.modes.items()),
        "Model input": f"{' x '.join(map(str, inspection.input_shape))}, resized by {preprocessing.resize}",
        "Intensity": preprocessing.intensity and "{:g} to {:g}".format(*preprocessing.intensity),
        "Imbalance": f"{inspection.imbalance:.1f} to 1",
        "Contact sheet": sheet,
    }
    for name, value in fields.items():
        if value:
            terminal.print_line(f"{name:<15}{value}")

    counts = [[f"{count:,}" for count in dataset.count_classes(split)] for split in dataset.splits.values()]
    totals = [f"({len(dataset.classes):,} in all)", *(f"{len(split):,}" for split in dataset.splits.values())]
    rows = [*zip(dataset.classes, *counts, strict=True), totals]
    terminal.stdout.print("\n" + terminal.format_table(["class", *dataset.splits], rows))

    terminal.stdout.print(f"\n{format_count(len(inspection.problems), 'problem')}")
    for problem in inspection.problems:
        terminal.print_message(f"- {problem.message}")
