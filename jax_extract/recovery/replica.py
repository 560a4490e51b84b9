"""Drives the recovery of a replica: heads, units, their order, the polish, and the check.

`methods/replica` says what each stage rests on. Every stage ends in a model, so a run that stops
short still returns the parts that it has confirmed.
"""

import functools
from typing import ClassVar

import numpy as np

from jax_extract.checking import replica as checking
from jax_extract.checking.function import usual_size
from jax_extract.common import limits
from jax_extract.common.status import Failure, Status
from jax_extract.engine.meter import SURVEY
from jax_extract.engine.view import View
from jax_extract.methods.heads import SideBySide
from jax_extract.methods.replica import order, polish
from jax_extract.methods.replica.embeddings import read_embeddings
from jax_extract.methods.replica.stream import Stream, survey_stream
from jax_extract.methods.replica.unit_fit import FINEST, Units
from jax_extract.methods.replica.units import find_units
from jax_extract.model.attention import Attention
from jax_extract.model.estimate import Estimate
from jax_extract.model.heads import Heads
from jax_extract.model.norm import Norm
from jax_extract.model.stack import Block, Stack
from jax_extract.numerics.significance import MISFIT_BOUND
from jax_extract.recovery.account import with_account
from jax_extract.recovery.driver import Driver, Ending
from jax_extract.recovery.stages import Stages, without_errors

FEWEST_OUTPUTS = 4  # With fewer, the derivatives hardly have a unique decomposition.
_QUERIES_A_DIMENSION = 150  # For one MLP of the usual size: its derivatives, and then its samples.
_GROWTH = 1e3  # Noise in what the layers add can be magnified so much on its way to a replica.


class Replica(SideBySide):
    """The method's first stage, which the driver can run. `replicate` adds the others.

    It reads heads only well enough to confirm them. The polish improves them for fewer queries.
    """

    name: ClassVar[str] = "replica"

    def aim(self, relative_noise: float) -> float:
        return limits.DEFAULT_TOLERANCE / 2


def replicate(driver: Driver) -> Ending:
    """Recovers a replica and checks it."""
    recovery = _Recovery(driver)
    try:
        ending = recovery.run()
    except Failure as failure:
        ending = Ending(Replica(None), failure)
    if ending.failure and recovery.confirmed:
        held = f"The result holds {recovery.confirmed}."
        ending = ending.but(failure=Failure(ending.status, f"{ending.failure.message} {held}"))
    ending = ending.but(estimate=recovery.best, noise=recovery.noise)
    return with_account(ending, [ending], driver.meter, driver.rng)


def examine(driver: Driver, model: Stack) -> Ending:
    """Checks anyone's replica."""
    view = View.of(driver.meter)
    tolerance = driver.tolerance or limits.DEFAULT_TOLERANCE
    longest = limits.length_to_check(view.box.max_length)
    try:
        found = checking.check_replica(view, model, driver.inputs, tolerance, longest, driver.rng)
    except Failure as failure:
        return Ending(Replica(None), failure)
    return Ending(Replica(None), found[1], estimate=without_errors(model), evidence=found[0])


class _Recovery:
    """One run's stages.

    Attributes:
        best: The model of the last stage that was finished.
        confirmed: What that model holds, in words.
    """

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.stages = Stages(driver)
        self.fitted = [X[1::2] for X in driver.inputs if len(X) > 1]
        self.held_out = [X[::2] for X in driver.inputs]
        self.usual = usual_size(driver.inputs)
        self.tolerance = driver.tolerance or limits.DEFAULT_TOLERANCE
        self.best: Estimate | None = None
        self.confirmed = ""
        self.noise: float | None = None

    def run(self) -> Ending:
        """Raises `Failure` if a stage fails. The check's verdict is returned."""
        view = View.of(self.driver.meter)
        surveying, rng = self.driver.rng.spawn(2)
        stream = survey_stream(view.checks(SURVEY), self.usual, surveying)
        self.noise = stream.noise / stream.spread
        stream = stream.but(view=view.but(reserve=checking.RESERVE + sum(map(len, self.held_out))))

        longest = limits.length_to_check(view.box.max_length)
        heads = _no_heads(stream)
        parts = []
        if stream.attends:
            self.best = self.stages.run("heads", self._heads)
            heads = self.best.model.as_layer()
            longest = int(self.best.diagnostics["checked_length"])
            are_confirmed = self.best.diagnostics["head_error"] <= limits.DEFAULT_TOLERANCE
            parts.append(_counted(heads.heads, are_confirmed, "heads"))
            self.confirmed = f"only {parts[0]}, in no order"

        # The heads of one layer usually fill the width, and each layer has an MLP.
        dimensions = max(heads.heads * heads.value_factors.right.shape[1], stream.width)
        view.meter.progress.expect("units", _QUERIES_A_DIMENSION * dimensions)
        self.best = self.stages.run("units", functools.partial(self._units, stream, heads))
        bound = MISFIT_BOUND * max(self.noise, FINEST)
        unexplained = self.best.diagnostics["unit_residual"] > bound
        parts.append(_counted(self.best.model.mlps[0].units, not unexplained, "units"))
        self.confirmed = f"{' and '.join(parts)}, side by side as one block"
        self.best = self.stages.run("order", functools.partial(self._order, stream, longest))
        self.confirmed = f"{' and '.join(parts)}, in order but unchecked, and with no readout"
        self.best = self.stages.run("polish", functools.partial(self._polish, stream))
        self.confirmed = f"the whole attempt, with {' and '.join(parts)}"

        model = self.best.model
        found = checking.check_replica(view, model, self.held_out, self.tolerance, longest, rng)
        return Ending(Replica(None), self._cause(stream, found[1], unexplained), evidence=found[0])

    def _heads(self, rng: np.random.Generator) -> Estimate:
        """Heads that fit but are unconfirmed will do, since the replica has a check of its own."""
        looser = self.tolerance if self.tolerance > limits.DEFAULT_TOLERANCE else None
        ending = Driver(self.driver.meter, rng, looser).run(Replica(looser))
        if ending.failure and ending.status is not Status.UNCONFIRMED:
            raise ending.failure
        assert ending.estimate
        assert ending.evidence
        found = ending.estimate.model
        figures = {"checked_length": float(ending.evidence.length), "head_error": ending.error}
        return without_errors(Heads.from_layer(found, found.final_norm), figures)

    def _units(self, stream: Stream, heads: Attention, rng: np.random.Generator) -> Estimate:
        """Returns one parallel block that holds every head and unit."""
        likely = [np.zeros((0, stream.width)), *(X[:, -1] for X in self.fitted)]
        values = heads.value_factors.dense().sum(axis=0)
        units = find_units(stream, values, np.concatenate(likely), rng)
        mlp = units.mlp.but(normalisation=heads.normalisation)
        residual = stream.residual or bool(units.linear.any())
        if not stream.norm:  # Its tokens were sent at this size.
            up, gate = (e and e.but(kernel=e.kernel / stream.size) for e in (mlp.up, mlp.gate))
            mlp = mlp.but(up=up, gate=gate)
        block = Block(heads if heads.heads else None, mlp, bool(heads.heads), residual)
        figures = {"unit_residual": units.residual / stream.spread, "token_size": stream.size}
        earlier = self.best.diagnostics if self.best else {}
        return without_errors(Stack((block,)), {**earlier, **figures})

    def _order(self, stream: Stream, longest: int, rng: np.random.Generator) -> Estimate:
        """Returns the blocks in order, with their constants and ε, and with no readout yet."""
        assert self.best
        model = self.best.model
        (summed,) = model.blocks
        if stream.residual:
            heads = summed.attention or _no_heads(stream)
            units = Units(summed.mlp, heads.value_factors.dense().sum(axis=0))
            embeddings = read_embeddings(stream, longest, rng) if stream.attends else None
            final_norm = Norm(stream.final_norm, 0.0) if stream.final_norm else None
            model = Stack(order.find_order(stream, heads, units, rng), embeddings, final_norm)
        if stream.norm:
            model = polish.fit_constants(stream, model, self.usual, rng)
        return self.best.but(model=model)

    def _polish(self, stream: Stream, rng: np.random.Generator) -> Estimate:
        assert self.best
        model = polish.polish(stream, self.best.model, self.fitted, self.usual, self.tolerance, rng)
        return self.best.but(model=model.but(readout=stream.readout))

    def _cause(self, stream: Stream, verdict: Failure | None, unexplained: bool) -> Failure | None:
        """Says why a replica that was recovered is wrong."""
        if not verdict or verdict.status is not Status.WRONG_MODEL:
            return verdict
        assert self.noise is not None
        if unexplained:
            cause = (
                "No units with one of the known activations explain what the layers add. Some may "
                "have been missed, or the black box has another activation, or a norm inside."
            )
        elif _GROWTH * self.noise > self.tolerance:
            return stream.too_rough(verdict.message)
        else:
            cause = (
                "Its parts explain large tokens, so take the weights to be exposed. The black box "
                "may join them in another way, not be causal, or treat some inputs apart."
            )
        return Failure(Status.UNEXPLAINED_RESIDUAL, f"{verdict.message} {cause}")


def _counted(count: int, confirmed: bool, noun: str) -> str:
    return f"{count:,} {'confirmed' if confirmed else 'unconfirmed'} {noun}"


def _no_heads(stream: Stream) -> Attention:
    width = stream.width
    layer = Attention(np.zeros((0, width, width)), np.zeros((0, width, stream.outputs)))
    return layer.but(normalisation=Norm(stream.norm, 0.0) if stream.norm else None)
