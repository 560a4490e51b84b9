"""Recover the parameters of a multi-head attention layer from black-box queries.

The public names are listed in `api`. They load on first use, so that the command line can take
charge of Ctrl-C before JAX starts its long import.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jax_extract.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        # `from jax_extract import files` comes through here too, and must not load everything.
        if not importlib.util.find_spec(f"{__name__}.{name}"):
            api = importlib.import_module(f"{__name__}.api")
            if name in ("__all__", *api.__all__):
                return getattr(api, name)
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")

    def __dir__() -> list[str]:
        return __getattr__("__all__")
