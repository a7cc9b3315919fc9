"""The only package that knows the hardware: placement, processes, precision and compilation."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
