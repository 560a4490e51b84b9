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

_LIBRARIES = ("torch", "transformers", "accelerate", "peft")
"""Their global variables hold no part of a user's model."""

_DICTS = (dict, collections.OrderedDict, collections.defaultdict)


def copied(module: Any, dtype_of: Callable[[Any], Any]) -> Any:
    """Returns a copy in evaluation mode, in which each tensor has the type `dtype_of(tensor)`."""
    twin = _Copier(module, dtype_of).owned(module)
    twin.eval()
    return twin


@contextlib.contextmanager
def borrowed(module: Any) -> Iterator[None]:
    """Puts a model in evaluation mode, and afterwards undoes what calls did to its attributes.

    The model's `eval` is not called, since some adapters merge their weights in it.
    """
    import torch

    saved = [(part, part.training, dict(vars(part))) for part in module.modules()]
    try:
        for part, _, attributes in saved:
            for name, value in attributes.items():
                if type(value) in (list, *_DICTS):
                    vars(part)[name] = copy.copy(value)
            if not isinstance(part, torch.jit.ScriptModule):
                for name, buffer in list(part.named_buffers(recurse=False, remove_duplicate=False)):
                    vars(part)["_buffers"][name] = buffer.clone()
        for part, _, _ in saved:
            part.training = False
        yield
    finally:
        for part, _, attributes in saved:
            vars(part).clear()
            vars(part).update(attributes)
        for part, training, _ in saved:
            part.training = training


class _Copier:
    """Copies a model with everything that leads back to it, keeping shared things shared."""

    def __init__(self, model: Any, dtype_of: Callable[[Any], Any]) -> None:
        import torch

        self._torch = torch
        self._dtype_of = dtype_of
        self._copies: dict[int, Any] = {}
        self._originals: list[Any] = []  # An id is unique only while its object lives.
        self._unfilled: dict[int, Any] = {}
        # Objects that `deepcopy` handles may refer to any of these, so they are made first.
        for part in model.modules():
            if not isinstance(part, torch.jit.ScriptModule):
                self._unfilled[id(part)] = self._keep(part, object.__new__(type(part)))
        for tensor in (*model.parameters(), *model.buffers()):
            self.referred(tensor)

    def owned(self, value: Any) -> Any:
        """Copies an attribute of a module. One that cannot be copied, such as a lock, is shared."""
        return self._copy(value, self.owned, self._deep_copy)

    def referred(self, value: Any) -> Any:
        """Copies what a function refers to. Objects that hold no part of a model are shared."""
        return self._copy(value, self.referred, self._holder)

    def _copy(self, value: Any, item: Callable[[Any], Any], other: Callable[[Any], Any]) -> Any:
        """Copies the items of a container with `item`, and an unknown object with `other`."""
        if id(value) in self._unfilled:
            return self._fill(self._unfilled.pop(id(value)), value, self.owned)
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, self._torch.Tensor):
            return self._keep(value, self._tensor(value))
        if isinstance(value, self._torch.jit.ScriptModule):
            return self._keep(value, self._script(value))
        if isinstance(value, self._torch.nn.Module):
            return self._fill(self._keep(value, object.__new__(type(value))), value, self.owned)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.MethodType):
            return types.MethodType(self.referred(value.__func__), self.referred(value.__self__))
        if type(value) is functools.partial:
            keywords = self.referred(value.keywords)
            twin = functools.partial(
                self.referred(value.func), *self.referred(value.args), **keywords
            )
            return self._fill(self._keep(value, twin), value, self.referred)
        if type(value) is tuple:
            return tuple(item(each) for each in value)
        if type(value) is list:
            items = self._keep(value, [])
            items.extend(item(each) for each in value)
            return items
        if type(value) in _DICTS:
            entries = self._keep(value, copy.copy(value))
            entries.update({key: item(each) for key, each in value.items()})
            return entries
        return other(value)

    def _keep(self, original: Any, twin: Any) -> Any:
        self._originals.append(original)
        self._copies[id(original)] = twin
        return twin

    def _fill(self, twin: Any, original: Any, item: Callable[[Any], Any]) -> Any:
        vars(twin).update({name: item(value) for name, value in list(vars(original).items())})
        return twin

    def _deep_copy(self, value: Any) -> Any:
        if self._holds_model(value):
            return self._holder(value)
        before = len(self._copies)
        try:
            return copy.deepcopy(value, self._copies)
        except Exception:  # Each class fails in its own way.
            while len(self._copies) > before:  # These copies are unfinished.
                self._copies.popitem()
            return value

    def _holds_model(self, value: Any) -> bool:
        """Whether this is an instance with a module, a tensor or a method among its attributes."""
        if isinstance(value, type | types.ModuleType):
            return False
        kinds = self._torch.nn.Module, self._torch.Tensor, types.MethodType
        return any(isinstance(each, kinds) for each in getattr(value, "__dict__", {}).values())

    def _holder(self, value: Any) -> Any:
        """Copies an object that holds a part of a model, such as a hook with a steering vector."""
        if not self._holds_model(value):
            return value
        try:
            twin = copy.copy(value)
        except Exception:  # Each class fails in its own way.
            return value
        return value if twin is value else self._fill(self._keep(value, twin), value, self.referred)

    def _tensor(self, tensor: Any) -> Any:
        parameter = self._torch.nn.Parameter
        if type(tensor) not in (self._torch.Tensor, parameter):
            return copy.deepcopy(
                tensor
            )  # A subclass, such as quantised weights, has its own rules.
        twin = tensor.detach().to(self._dtype_of(tensor), copy=True)
        twin = parameter(twin, tensor.requires_grad) if type(tensor) is parameter else twin
        vars(twin).update(vars(tensor))
        return twin

    def _script(self, module: Any) -> Any:
        twin = copy.deepcopy(module)
        for tensor in twin.parameters():
            as_parameter = self._torch.nn.Parameter(tensor.data, requires_grad=False)
            tensor.data = tensor.data.to(self._dtype_of(as_parameter))
        for tensor in twin.buffers():
            tensor.data = tensor.data.to(self._dtype_of(tensor))
        return twin

    def _function(self, function: Any) -> Any:
        """Makes the same function anew, with its closure, defaults and globals on the copy."""
        is_library = function.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES
        namespace = function.__globals__ if is_library else dict(function.__globals__)
        cells = function.__closure__ or ()
        new_cells = [cell for cell in cells if id(cell) not in self._copies]
        for cell in new_cells:
            self._keep(cell, types.CellType())
        closure = tuple(self._copies[id(cell)] for cell in cells)
        twin = types.FunctionType(function.__code__, namespace, function.__name__, None, closure)
        self._keep(function, twin)
        for cell in new_cells:
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                self._copies[id(cell)].cell_contents = self.referred(cell.cell_contents)
        twin.__defaults__ = self.referred(function.__defaults__)
        twin.__kwdefaults__ = self.referred(function.__kwdefaults__)
        if not is_library:
            for name in _names(function.__code__) & namespace.keys():
                value = namespace[name]
                home = getattr(value, "__globals__", function.__globals__)
                if isinstance(value, types.MethodType) or home is function.__globals__:
                    namespace[name] = self.referred(value)
        return self._fill(twin, function, self.referred)


def _names(code: types.CodeType) -> set[str]:
    """Returns every name that this code, or a function inside it, may look up among the globals."""
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return set(code.co_names).union(*map(_names, inner))
