import json
from pathlib import Path
from typing import Annotated

import typer

from jaxcnn import terminal
from jaxcnn.cli.flags import AsJson

_DEFAULT_PATH = Path("comparison.png")


def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run directories.")],
    out: Annotated[Path, typer.Option(metavar="PNG", help="The plot: .png, .svg or .pdf.")] = _DEFAULT_PATH,
    as_json: AsJson = False,
) -> None:
    """Rank runs by validation score, and plot their learning curves together."""
    from jaxcnn.analysis import figures
    from jaxcnn.evaluation import comparison

    result = comparison.compare(runs)
    if as_json:
        print(json.dumps(result.rows))
    else:
        result.show()
    for caveat in result.caveats:
        terminal.log_warning(caveat)
    figures.save(figures.overlaid_curves(result.histories, result.metric), out)
    terminal.log_info(f"Wrote {out}")
