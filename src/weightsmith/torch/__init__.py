"""Live torch modules: freezing, profiling, narrowing and export. Needs the `torch` extra.

The public names are those in __init__.pyi. Each is imported on first use, so that freezing a model does not
need what exporting one does.
"""

import lazy_loader

from weightsmith.core.extras import require_extra

require_extra("torch", "weightsmith.torch")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
