"""A user's own Python function as the black box: `--python MODULE:FUNCTION`."""

import importlib
import operator
import os
import runpy
import sys
import types
from collections.abc import Callable
from typing import Any


def load(name: str) -> Callable[[Any], Any]:
    """Returns the function, wrapped so that whatever it raises is reported under its name.

    MODULE is a module's name, found from the working directory too, or a path to a .py file.
    """
    module, _, attribute = name.rpartition(":")
    if not (module and attribute):
        raise ValueError(f"--python takes MODULE:FUNCTION, such as client:ask, not {name!r}")
    try:
        loaded = _import(module)
    except (Exception, SystemExit) as error:  # Whatever the user's module does, it did not load.
        raise ValueError(f"could not import {module}: {type(error).__name__}: {error}") from error
    try:
        function = operator.attrgetter(attribute)(loaded)
    except AttributeError:
        raise ValueError(f"{module} has no {attribute}") from None
    if not callable(function):
        raise ValueError(f"{name} is a {type(function).__name__}, not a function")

    def answer(X: Any) -> Any:
        try:
            return function(X)
        except (Exception, SystemExit) as error:
            raise ValueError(f"{name} raised {type(error).__name__}: {error}") from error

    return answer


def _import(module: str) -> object:
    if module.endswith(".py"):
        sys.path.insert(0, os.path.dirname(os.path.abspath(module)))
        return types.SimpleNamespace(**runpy.run_path(module))
    sys.path.insert(0, os.getcwd())
    return importlib.import_module(module)
