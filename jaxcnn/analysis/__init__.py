"""Analysis of a trained model: summaries, figures, Grad-CAM and the HTML report."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["figures", "filters", "pictures"])
