"""Copies a PyTorch model in another precision, and runs the original without leaving a trace.

`copy.deepcopy` will not do. It fails on a tensor that is the result of a calculation, as weight
norm, pruning and hooks leave them. It also shares functions, so that a hook or a patched `forward`
in the copy would go on calling the original.
"""

import collections
import contextlib
import copy
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

_LIBRARIES = ("torch", "transformers", "accelerate", "peft")  # No user's model is in their globals.
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)


@contextlib.contextmanager
def borrowed(model: Any) -> Iterator[None]:
    """Puts a model in evaluation mode, and afterwards undoes what calls did to its attributes.

    The model's `eval` is not called, since some adapters merge their weights in it.
    """
    saved = [(part, part.training, dict(vars(part))) for part in model.modules()]
    try:
        for part, _, attributes in saved:
            for name, value in attributes.items():
                if type(value) in (list, *_DICTS):
                    vars(part)[name] = copy.copy(value)
            if type(attributes.get("_buffers")) in _DICTS:  # TorchScript keeps its own elsewhere.
                for name, buffer in list(part.named_buffers(recurse=False, remove_duplicate=False)):
                    vars(part)["_buffers"][name] = buffer.clone()
            part.training = False
        yield
    finally:
        for part, training, attributes in saved:
            vars(part).clear()
            vars(part).update(attributes)
            part.training = training


def copied(model: Any, dtype_of: Callable[[Any], Any]) -> Any:
    """Returns a copy in evaluation mode, in which each tensor has the type `dtype_of(tensor)`."""
    import torch

    copier = _Copier(torch, dtype_of)
    # The parts and weights are made first, since an object that `deepcopy` handles may hold any.
    parts = [part for part in model.modules() if not isinstance(part, torch.jit.ScriptModule)]
    blanks = [copier.keep(part, object.__new__(type(part))) for part in parts]
    copier.copy([*model.parameters(), *model.buffers()])
    for part, blank in zip(parts, blanks, strict=True):
        copier.fill(part, blank, owned=True)
    new = copier.copy(model)
    new.eval()
    return new


class _Copier:
    """Copies a model with everything that leads back to it, keeping shared things shared."""

    def __init__(self, torch: Any, dtype_of: Callable[[Any], Any]) -> None:
        self.torch = torch
        self.dtype_of = dtype_of
        self.copies: dict[int, Any] = {}  # By the original's id, as `deepcopy` keeps them.
        self.originals: list[Any] = []  # An id is unique only while its object lives.

    def copy(self, value: Any, owned: bool = False) -> Any:
        """Returns the copy of any value.

        Args:
            owned: Whether it belongs to a module, and is not just something that a function uses.
        """
        if id(value) in self.copies:
            return self.copies[id(value)]
        if isinstance(value, self.torch.Tensor):
            return self.keep(value, self._tensor(value))
        if isinstance(value, self.torch.jit.ScriptModule):
            return self.keep(value, self._script(value))
        if isinstance(value, self.torch.nn.Module):
            return self.fill(value, object.__new__(type(value)), owned=True)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.MethodType):
            return types.MethodType(*self.copy((value.__func__, value.__self__)))
        if type(value) is functools.partial:
            function, arguments, options = self.copy((value.func, value.args, value.keywords))
            return self.fill(value, functools.partial(function, *arguments, **options))
        if type(value) is tuple:
            return tuple(self.copy(each, owned) for each in value)
        if type(value) in (list, *_DICTS):
            container = self.keep(value, copy.copy(value))
            for key in range(len(value)) if type(value) is list else list(value):
                container[key] = self.copy(value[key], owned)
            return container
        return self._other(value, owned)

    def _other(self, value: Any, owned: bool) -> Any:
        """Copies an object that is owned, or that holds a part of a model, as a hook object may.

        Any other is shared with the original, and so is one that cannot be copied, like a lock.
        """
        is_instance = not isinstance(value, type | types.ModuleType)
        attributes = getattr(value, "__dict__", {}).values() if is_instance else ()
        parts = (self.torch.nn.Module, self.torch.Tensor, types.MethodType)
        before = len(self.copies)
        try:
            if any(isinstance(each, parts) for each in attributes):
                shallow = copy.copy(value)
                return value if shallow is value else self.fill(value, shallow)
            return copy.deepcopy(value, self.copies) if owned else value
        except Exception:  # Each class fails in its own way.
            while len(self.copies) > before:  # These copies are unfinished.
                self.copies.popitem()
            return value

    def keep(self, original: Any, new: Any) -> Any:
        """Records `new` as the copy of `original`, and returns it."""
        self.originals.append(original)
        self.copies[id(original)] = new
        return new

    def fill(self, original: Any, new: Any, owned: bool = False) -> Any:
        """Gives a new object copies of the original's attributes, which may lead back to it."""
        self.keep(original, new)
        vars(new).update(self.copy(dict(vars(original)), owned))
        return new

    def _tensor(self, tensor: Any) -> Any:
        parameter = self.torch.nn.Parameter
        # A subclass, such as that of quantised weights, has its own rules.
        if type(tensor) not in (self.torch.Tensor, parameter):
            return copy.deepcopy(tensor)
        new = tensor.detach().to(self.dtype_of(tensor), copy=True)
        new = parameter(new, tensor.requires_grad) if type(tensor) is parameter else new
        vars(new).update(vars(tensor))
        return new

    def _script(self, module: Any) -> Any:
        new = copy.deepcopy(module)
        for tensor in new.parameters():  # TorchScript gives these as plain tensors.
            tensor.data = tensor.data.to(self.dtype_of(self.torch.nn.Parameter(tensor.data, False)))
        for tensor in new.buffers():
            tensor.data = tensor.data.to(self.dtype_of(tensor))
        return new

    def _function(self, function: Any) -> Any:
        """Makes the same function anew, with its closure, defaults and globals on the copy."""
        is_library = function.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES
        namespace = function.__globals__ if is_library else dict(function.__globals__)
        cells = function.__closure__ or ()
        # The cells are filled last, since a closure may hold the function itself.
        unfilled = [cell for cell in cells if id(cell) not in self.copies]
        closure = tuple(self.copies.setdefault(id(cell), types.CellType()) for cell in cells)
        new = types.FunctionType(function.__code__, namespace, function.__name__, None, closure)
        self.fill(function, new)
        for cell in unfilled:
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                self.copies[id(cell)].cell_contents = self.copy(cell.cell_contents)
        new.__defaults__ = self.copy(function.__defaults__)
        new.__kwdefaults__ = self.copy(function.__kwdefaults__)
        for name in () if is_library else _global_names(function.__code__) & namespace.keys():
            value = namespace[name]
            # A function that was imported from elsewhere stays as it is.
            home = getattr(value, "__globals__", function.__globals__)
            if isinstance(value, types.MethodType) or home is function.__globals__:
                namespace[name] = self.copy(value)
        return new


def _global_names(code: types.CodeType) -> set[str]:
    """Returns every name that this code, or a function inside it, may look up among the globals."""
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return set(code.co_names).union(*map(_global_names, inner))
