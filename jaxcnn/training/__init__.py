"""From a call to a finished run: every entry point in `api` is `run_job(resolve_job(...))`."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
