"""Recovers the parameters of multi-head attention from black-box queries.

The public names are listed in `__init__.pyi`. They load on first use, so that the command line can
take charge of Ctrl-C before JAX starts its long import.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
