"""Every setting, with its name, default and description. The flags are generated from these fields.

This package imports neither JAX nor NumPy, so that the command line starts quickly.
"""

from jaxcnn.config.recipe import Recipe
from jaxcnn.config.run_options import RunOptions
from jaxcnn.config.setting import Setting, get_settings

__all__ = ["Recipe", "RunOptions", "Setting", "get_settings"]
