"""Rendering of the Jinja templates, and their filters."""

import base64
import io
from pathlib import PurePath
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup

from jaxcnn import terminal
from jaxcnn.analysis.pictures import to_image
from jaxcnn.runs.recipe_json import is_code

_MAX_PNG_PIXELS = 100 * 100


def render_template(template: str, **context: Any) -> str:
    """Return the HTML of the file `template`, with the variables in `context`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_escape_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["zip"] = zip
    environment.filters |= {
        "count": "{:,}".format,
        "percent": lambda fraction, digits=1: f"{fraction:.{digits}%}",
        "image_uri": _encode_image,
        "svg": lambda content: _build_data_uri("svg+xml", content),
        "short_path": _shorten_path,
        "setting": _format_setting,
    }
    return environment.get_template(template).render(context)


def _escape_text(value: Any) -> Any:
    """HTML escaping alone would let control characters and direction overrides through."""
    return value if isinstance(value, Markup) else terminal.escape_control_characters(value)


def _encode_image(pixels: np.ndarray, max_side: int = 128) -> Markup:
    """Downsampling and JPEG bound the size of the page."""
    image = to_image(pixels, max_side)
    image_format = "png" if image.width * image.height <= _MAX_PNG_PIXELS else "jpeg"
    image.save(buffer := io.BytesIO(), image_format, quality=80)
    return _build_data_uri(image_format, buffer.getvalue())


def _build_data_uri(image_format: str, content: bytes) -> Markup:
    return Markup(f"data:image/{image_format};base64,{base64.b64encode(content).decode()}")


def _format_setting(value: Any) -> str:
    """Abbreviate a saved setting. A custom function is shown by its name."""
    if isinstance(value, dict):
        if is_code(value):
            return value["name"]
        if value.keys() == {"type", "settings"}:
            return f"{value['type']}({_format_setting(value['settings'])})"
        return ", ".join(f"{name}={_format_setting(item)}" for name, item in value.items())
    if isinstance(value, list):
        return f"[{', '.join(map(_format_setting, value))}]" if len(str(value)) < 4000 else "too many values"
    return str(value)


def _shorten_path(name: str) -> str:
    """Keep the last three components of an absolute path: usually the split, the class and the file."""
    return "/".join(PurePath(name).parts[-3:]) if PurePath(name).is_absolute() else name
