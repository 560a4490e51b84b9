"""The ε of each norm, fitted on small tokens once the rest of the model is known.

Tokens of natural size hardly show an ε. Small ones do, and through a norm they also magnify any
bias. So a bias or an ε that the answers do not call for is set to zero.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

from jax_extract.methods.stages.sphere import Sphere
from jax_extract.model.attention import Attention
from jax_extract.model.formula import Factored
from jax_extract.model.norm import Norm
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.significance import TINY

_SEQUENCES = 192  # About a dozen for each decade of size, alone and among larger tokens.
_SMALLEST = 1e-7  # Such entries show an ε of 1e-14. The least in common use is 1e-12.
_TRIED = 10 ** np.arange(-14, -1.9, 0.5)  # A descent converges from within a factor of 2.
_SWEEPS = 2  # Of the search. The second undoes what a wrong ε elsewhere did to the first.
_AS_GOOD = 1.05  # A simpler model whose misfit is within this factor is taken.


class _Epsilon(NamedTuple):
    """How to read and to set one norm's ε, which may have an entry for each head."""

    of: Callable[[Any], np.ndarray]
    set: Callable[[Attention, np.ndarray], Attention]


def with_epsilons(sphere: Sphere, model: Attention, in_front: bool) -> Attention:
    """Returns the model with each ε fitted. `in_front` says whether that norm's is unknown too."""
    epsilons = _epsilons(sphere, model, in_front)
    if not epsilons:
        return model
    sizes = _SMALLEST ** sphere.rng.random((_SEQUENCES, 3, 1))
    sizes[::2] = sizes[::2, :1]
    sizes[::8] = 1
    X = sphere.view.box.as_received(sphere.radius * sizes * sphere.draw(_SEQUENCES, 3))
    answers = sphere.view.ask_unless_refused(X, expected=False)
    if answers is None:
        return model

    def misses(model: Attention) -> np.ndarray:
        return (model(X) - answers).ravel()

    def misfit(model: Attention) -> float:
        return rms(misses(model))

    def simplified(model: Attention, *changes: Callable[[Attention], Attention]) -> Attention:
        for change in changes:
            simpler = change(model)
            if simpler is not model and misfit(simpler) < _AS_GOOD * misfit(model):
                model = simpler
        return model

    for epsilon in epsilons:  # A fit on the sphere may have left one under zero.
        model = epsilon.set(model, epsilon.of(model).clip(0))
    for epsilon in epsilons * _SWEEPS:
        tried = [epsilon.set(model, np.full(len(epsilon.of(model)), each)) for each in _TRIED]
        model = min([model, *tried], key=misfit)
    model = _descended(model, epsilons, misses)
    model = simplified(model, _without_offset, _without_key_bias, _without_query_bias)
    model = _descended(model, epsilons, misses)
    zeroings = [lambda model, e=e: e.set(model, 0 * e.of(model)) for e in epsilons]
    return simplified(model, *zeroings)


def _descended(
    start: Attention, epsilons: list[_Epsilon], misses: Callable[[Attention], np.ndarray]
) -> Attention:
    """Returns the model at the nearest minimum, with each ε as a multiple of its start."""
    units = [np.maximum(each.of(start), _TRIED[0]) for each in epsilons]
    ends = np.cumsum([len(each) for each in units])
    size = rms(misses(start)) + TINY

    def model_at(multiples: np.ndarray) -> Attention:
        model = start
        for epsilon, unit, part in zip(epsilons, units, np.split(multiples, ends), strict=False):
            model = epsilon.set(model, unit * abs(part))
        return model

    found = scipy.optimize.least_squares(
        lambda multiples: misses(model_at(multiples)) / size,
        np.ones(ends[-1]),
        diff_step=1e-5,
        xtol=1e-12,
        gtol=None,
        ftol=1e-3,
        max_nfev=30,
    )
    return model_at(found.x)


def _epsilons(sphere: Sphere, model: Attention, in_front: bool) -> list[_Epsilon]:
    """Returns those that are to be fitted, for a model that was read on this sphere."""
    size = sphere.radius / model.width**0.5

    def with_front(model: Attention, epsilon: np.ndarray) -> Attention:
        """Scales the weights, so that tokens of that size get the same answers as before."""
        old = model.normalisation
        assert old
        growth = ((size**2 + epsilon[0]) / (size**2 + old.epsilon)) ** 0.5
        heads = model.but(normalisation=None, output_norm=None)
        heads = heads.rescaled(np.full(model.width, growth)).but(skip_weights=model.skip_weights)
        norm = Norm(old.kind, float(epsilon[0]))
        return heads.but(normalisation=norm, output_norm=model.output_norm)

    def with_after(model: Attention, epsilon: np.ndarray) -> Attention:
        after = model.output_norm
        assert after
        return model.but(output_norm=after.but(norm=Norm(after.norm.kind, float(epsilon[0]))))

    def within_heads(name: str) -> _Epsilon:
        def with_epsilon(model: Attention, epsilon: np.ndarray) -> Attention:
            assert model.nonlinear
            norm = getattr(model.nonlinear, name).but(epsilon=epsilon)
            return model.but(nonlinear=model.nonlinear.but(**{name: norm}))

        return _Epsilon(lambda model: getattr(model.nonlinear, name).epsilon, with_epsilon)

    found = []
    if in_front and model.normalisation:
        found.append(_Epsilon(lambda model: np.array([model.normalisation.epsilon]), with_front))
    if model.output_norm:
        found.append(_Epsilon(lambda model: np.array([model.output_norm.norm.epsilon]), with_after))
    if model.nonlinear and model.nonlinear.key_norm:
        found += [within_heads("key_norm"), within_heads("query_norm")]
    return found


def _without_offset(model: Attention) -> Attention:
    return model.but(output_bias=0 * model.output_bias)


def _without_key_bias(model: Attention) -> Attention:
    part = model.nonlinear
    if not (part and part.key_norm):
        return model
    norm = part.key_norm.but(factors=_without_last(part.key_norm.factors.mT).mT)
    return model.but(nonlinear=part.but(key_bias=0 * part.key_bias, key_norm=norm))


def _without_query_bias(model: Attention) -> Attention:
    part = model.nonlinear
    if not (part and part.query_norm):
        return model
    keys, queries = model.score_factors
    norm = part.query_norm.but(factors=_without_last(part.query_norm.factors.mT).mT)
    scoring = Factored(keys, _without_last(queries))
    return model.but(score_factors=scoring, nonlinear=part.but(query_norm=norm))


def _without_last(array: np.ndarray) -> np.ndarray:
    """Returns the array with zeros for its last column."""
    return np.append(array[..., :-1], 0 * array[..., -1:], axis=-1)
