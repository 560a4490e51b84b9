"""`jax-extract sweep`"""

import dataclasses
import math
from typing import Annotated, Any

from jax_extract.cli import commas, function, options, terminal
from jax_extract.cli.parsing import LIST, flag
from jax_extract.cli.source import Source
from jax_extract.common import limits
from jax_extract.disk import files
from jax_extract.experiments import combinations
from jax_extract.experiments.settings import AXES, DTYPES, METHODS
from jax_extract.experiments.sweep import possible_trials, run_sweep
from jax_extract.experiments.targets import CheckpointPart, RandomLayers, SweepTarget, UserFunction

_ACROSS = (*AXES, "relative_noise")


@dataclasses.dataclass(frozen=True)
class _SweptSource(Source):
    """A black box of several widths, or random layers of several shapes."""

    width: Annotated[str | None, "Token widths; 3,8 for random layers by default.", LIST] = None
    heads: Annotated[str | None, "Random layers' heads; 1,2,4 by default.", LIST] = None

    def open(self, out: str) -> SweepTarget:
        """Returns the target of a sweep into the folder `out`."""
        if self.path is not None:
            self.refuse(["heads"], "a checkpoint")
            part = self.open_target(self.open_checkpoint(out), self.layer)
            name = files.absolute(self.path).name
            return CheckpointPart.of(part, name, scope=self.scope, accepts=self.limits)
        widths = commas.numbers("--width", self.width or "3,8", int, limits.MAX_WIDTH)
        shared: dict[str, Any] = {"widths": widths, "outputs": self.outputs, "accepts": self.limits}
        if self.python is not None:
            self.refuse(["heads"], "--python")
            ask = function.load(self.python)
            return UserFunction(name=self.python, ask=ask, is_whole=self.is_whole, **shared)
        heads = commas.numbers("--heads", self.heads or "1,2,4", int, limits.MAX_HEADS)
        return RandomLayers(heads=heads, runs_in_mpmath=self.outputs is None, **shared)


@dataclasses.dataclass(frozen=True)
class _Grid:
    """The lists of settings, as they were typed."""

    HEADING = "Methods, defences and budgets; `none` turns one off"

    method: Annotated[str | None, f"{', '.join(METHODS)}.", LIST] = None
    precision: Annotated[str, "Floating-point types, or mpmath's digits.", LIST] = "float64"
    noise: Annotated[str | None, "Gaussian noise of these absolute sizes.", LIST] = None
    relative_noise: Annotated[bool, "Scale --noise by each answer."] = False
    absolute_noise: Annotated[str, "Absolute noise to add to relative noise.", LIST] = "none"
    round_digits: Annotated[str, "Significant digits of an answer.", LIST] = "none"
    round_decimals: Annotated[str, "Decimal places of an answer.", LIST] = "none"
    max_token_norm: Annotated[str, "Caps on the norm of a token.", LIST] = "none"
    max_queries: Annotated[str, "Budgets, checks included.", LIST] = "none"
    tolerance: Annotated[str, "Errors to reach and accept.", LIST] = "none"
    seeds: Annotated[int, "Trials for each combination."] = 10

    def values(self, default_methods: str) -> dict[str, Any]:
        """Returns the values of each setting of a `Trial`."""
        dtypes = {name: name for name in DTYPES}
        precisions = commas.numbers("--precision", self.precision, int, limits.MAX_DIGITS, **dtypes)
        return {
            "method": commas.words(self.method or default_methods),
            "precision": list(map(str, precisions)),
            **self._noises(),
            "round_digits": self._limits("round_digits", int, limits.MAX_DIGITS),
            "round_decimals": self._limits("round_decimals", int, limits.MAX_DIGITS),
            "max_token_norm": self._limits("max_token_norm", float),
            "max_queries": self._limits("max_queries", int),
            "tolerance": self._limits("tolerance", float),
            "seed": range(limits.whole_number("--seeds", self.seeds, most=limits.MAX_TRIALS)),
        }

    def _limits(self, name: str, kind: type, most: float = math.inf) -> list[Any]:
        return commas.numbers(flag(name), getattr(self, name), kind, most, none=None)

    def _noises(self) -> dict[str, list[float]]:
        """Returns the sizes for a trial's two settings, of which `noise` is the relative one."""
        if self.relative_noise and self.noise is None:
            raise ValueError("--relative-noise needs --noise SIZE")
        sizes = commas.numbers("--noise", self.noise or "none", float, none=0.0)
        added = commas.numbers("--absolute-noise", self.absolute_noise, float, none=0.0)
        if self.relative_noise or not any(sizes):
            return {"noise": sizes, "absolute_noise": added}
        if any(added):
            raise ValueError(
                "--noise and --absolute-noise are both absolute; add --relative-noise to make the "
                "first relative, or give only one of them"
            )
        return {"noise": [0.0], "absolute_noise": sizes}


def sweep(
    out: Annotated[str, "The folder for trials.csv, tables and plots.", "DIR"],
    source: _SweptSource,
    grid: _Grid,
    running: options.Running,
    across: Annotated[str | None, "The horizontal axis of the plots.", "SETTING"] = None,
) -> int:
    """Extract over a grid of methods, defences and budgets. Run it again to resume or extend it."""
    from jax_extract.experiments import folder  # Matplotlib is slow to import.

    across = across and across.lower().replace("-", "_")
    if across not in (None, *_ACROSS):
        raise ValueError(f"--across takes one of {', '.join(_ACROSS)}, not {across!r}")
    values = grid.values("auto" if source.path or source.python else "interpolation,isolation")
    target = source.open(out)
    trials = possible_trials(target, values)
    place = folder.destination(files.absolute(out))
    place.rehearse()
    with running.on_device():
        found = combinations.gather(run_sweep(target, trials, place.folder, running.quiet))
    for name in folder.write(found, _axis(across, grid, combinations.varied(found)), place):
        terminal.tell(f"{name} was not written: the file of that name is not ours, or has changed.")
    saved = ("Saved", f"{place.folder / 'trials.csv'}, with summary.md, summary.csv and the plots")
    terminal.show_facts("Sweep finished", True, [*_facts(found), saved])
    return 0


def _axis(across: str | None, grid: _Grid, varied: list[str]) -> str | None:
    """Returns the setting that --across names.

    `noise` means what --noise means in this command, unless only the other kind varies.
    """
    if across != "noise":
        return "noise" if across == "relative_noise" else across
    kinds = ["noise", "absolute_noise"] if grid.relative_noise else ["absolute_noise", "noise"]
    return next((kind for kind in kinds if kind in varied), kinds[0])


def _facts(found: list[combinations.Combination]) -> list[tuple[str, str]]:
    counts = ((each.trials, each.recovered, each.unconfirmed, each.wrong) for each in found)
    trials, recovered, unconfirmed, wrong = map(sum, zip(*counts, strict=True))
    facts = [("Recovered", f"{recovered} of {trials}")]
    if unconfirmed:
        facts.append(("Fit, but unconfirmed", f"{unconfirmed}, which may well have been recovered"))
    if wrong:
        facts.append(("Fit, but wrong", f"{wrong}, whose true error is over the tolerance"))
    if recovered + unconfirmed < trials:
        facts.append(("Note", "A failure is no proof that a model is safe."))
    return facts
