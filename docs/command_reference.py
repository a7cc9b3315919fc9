"""A MkDocs hook that appends every command's help, from the typer app, to commands.md."""

import html
import re
from collections.abc import Iterator
from typing import Any

import typer

from jaxcnn import cli


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    return "\n".join([markdown, *_format_commands()]) if page.file.src_uri == "commands.md" else markdown


def _format_commands() -> Iterator[str]:
    for name, command in typer.main.get_command(cli.app).commands.items():
        context = typer.Context(command, info_name=f"jaxcnn {name}")
        yield f"\n## jaxcnn {name}\n\n{_escape_markdown(command.help)}\n"
        yield f"```text\n{command.get_usage(context)}\n```\n"
        records = [record for parameter in command.params if (record := parameter.get_help_record(context))]
        if records:
            yield "| Argument | Description |\n|---|---|"
            yield from (f"| `{usage}` | {_escape_markdown(description)} |" for usage, description in records)


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\*_|\[\]]", r"\\\g<0>", html.escape(" ".join(text.split()), quote=False))
