def models() -> None:
    """List the built-in models, with their parameter counts and FLOPs."""
    from jaxcnn import terminal
    from jaxcnn.analysis.pictures import format_shape
    from jaxcnn.analysis.summary import summarize
    from jaxcnn.models import CATALOGUE, create
    from jaxcnn.pretrained_weights import PUBLISHED

    rows = []
    for name in CATALOGUE:
        summary = summarize(model := create(name))
        counts = (f"{count:,}" for count in (model.num_classes, summary.parameters, summary.flops))
        rows.append([name, format_shape(summary.input_shape), *counts, "yes" if name in PUBLISHED else ""])
    headings = ["model", "input", "classes", "parameters", "FLOPs per image", "pretrained"]
    terminal.print_table(terminal.format_table(headings, rows, text_columns=2))
