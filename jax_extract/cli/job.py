"""What `extract` is asked to do: its options, and one run of them on a black box."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, Literal

import jax_extract as jx
from jax_extract.checkpoints.files.formats import open_npy
from jax_extract.checkpoints.files.locate import Checkpoint
from jax_extract.cli import options
from jax_extract.cli.conclusion import Origin, origin_of
from jax_extract.cli.source import Source
from jax_extract.common import limits
from jax_extract.disk import files
from jax_extract.disk.files import PathLike
from jax_extract.engine.blackbox import BlackBox
from jax_extract.experiments import checksums
from jax_extract.methods.base import Method
from jax_extract.methods.interpolation.method import too_many_for
from jax_extract.recovery.choice import IN_FLOATS

_MethodName = Literal["auto", "by-value", "fit", "interpolation", "isolation", "unmixing"]
_Precision = Literal["float64", "float32", "float16", "bfloat16"]


@dataclasses.dataclass(frozen=True)
class SingleSource(Source):
    """A black box of one width and one precision."""

    width: Annotated[int | None, "The length of the function's tokens."] = None
    precision: Annotated[_Precision | None, "How it computes; float64 by default."] = None
    digits: Annotated[int | None, "Compute it in mpmath instead."] = None
    max_token_norm: Annotated[float | None, "Refuse larger tokens."] = None

    def __post_init__(self) -> None:
        if (self.path is None) == (self.python is None):
            raise ValueError("give either a checkpoint's PATH or --python MODULE:FUNCTION")
        if self.precision and self.digits is not None:
            raise ValueError("give --precision or --digits, not both")
        if self.python is not None:
            self.refuse(["digits"], "--python")
        super().__post_init__()

    @property
    def dtype(self) -> str | None:
        """The floating-point type in which the black box computes, or None for mpmath."""
        return (self.precision or "float64") if self.digits is None else None


@dataclasses.dataclass(frozen=True)
class Distortions:
    """Noise and rounding to apply to every answer, in that order."""

    HEADING = "Approximate answers"

    noise: Annotated[float | None, "Add noise of this absolute size."] = None
    noise_kind: Annotated[Literal["gaussian", "bounded"], "Its distribution."] = "gaussian"
    relative_noise: Annotated[bool, "Scale it by each answer."] = False
    round_digits: Annotated[int | None, "Round to significant digits."] = None
    round_bits: Annotated[int | None, "Round to significant bits."] = None
    round_decimals: Annotated[int | None, "Round to decimal places."] = None

    def __post_init__(self) -> None:
        if self.noise is None and (self.relative_noise or self.noise_kind != "gaussian"):
            raise ValueError("--relative-noise and --noise-kind need --noise SIZE")

    @property
    def given(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        return {name: now for name, now in vars(self).items() if now != getattr(Distortions, name)}

    def apply(self, oracle: jx.Oracle, seed: int) -> jx.Oracle:
        """Returns the oracle whose answers are distorted."""
        if self.noise is not None:
            form: dict[str, Any] = {"kind": self.noise_kind, "relative": self.relative_noise}
            oracle = oracle.with_noise(self.noise, seed=seed, **form)
        if self.round_digits is not None or self.round_bits is not None:
            oracle = oracle.rounded(digits=self.round_digits, bits=self.round_bits)
        if self.round_decimals is not None:
            oracle = oracle.rounded(decimals=self.round_decimals)
        return oracle


@dataclasses.dataclass(frozen=True)
class Job:
    """All the options of `extract`."""

    out: Annotated[str, "The folder for the result.", "DIR"]
    source: SingleSource
    distortions: Distortions
    running: options.Running
    method: Annotated[_MethodName, "auto picks by the outputs, precision and defences."] = "auto"
    heads: Annotated[int | None, "Interpolation: the number of heads."] = None
    max_heads: Annotated[int | None, "Interpolation: a bound on it."] = None
    transformer: Annotated[bool, "Include the ReLU network after the layer."] = False
    replica: Annotated[bool, "Recover the MLPs and the order too, as a model that runs."] = False
    inputs: Annotated[str | None, "With --replica: a .npy of your own sequences.", "FILE"] = None
    tolerance: Annotated[float | None, "The error to reach and accept."] = None
    max_queries: Annotated[int | None, "A budget, checks included."] = None
    seed: Annotated[int, "Fixes every random choice."] = 0
    journal: Annotated[str | None, "Keep every answer here, and resume from it.", "DIR"] = None
    no_journal: Annotated[bool, "With --python, keep no journal inside --out."] = False
    force: options.Force = False
    json: options.Json = False

    def __post_init__(self) -> None:
        limits.whole_number("--seed", self.seed, least=0)
        if self.no_journal and self.journal is not None:
            raise ValueError("give --journal or --no-journal, not both")
        can_unmix = isinstance(self.chosen_method(), jx.Unmixing | None) and not self.transformer
        if self.source.is_whole and not can_unmix:
            scope = self.source.scope
            raise ValueError(f"--scope {scope} is read by unmixing, and takes no other method")
        if self.replica and not (self.source.is_whole or self.source.python):
            raise ValueError("--replica needs --scope block or --scope model")
        if self.replica and (self.chosen_method() or self.transformer):
            raise ValueError("--replica has a method of its own, and takes no other")
        if self.inputs is not None and (not self.replica or self.source.is_every_layer):
            raise ValueError("--inputs is for --replica, on one block or a whole model")
        if refusal := too_many_for(self.heads, self.source.dtype):
            raise ValueError(refusal)

    def chosen_method(self) -> Method | None:
        """Returns the method that the options name or imply, or None to leave it open."""
        implied = (self.heads, self.max_heads, self.source.digits) != (None, None, None)
        if self.method in IN_FLOATS:
            if implied:
                raise ValueError("--heads, --max-heads and --digits are for --method interpolation")
            return IN_FLOATS[self.method]()
        if self.method == "interpolation" or implied:
            return jx.Interpolation(heads=self.heads, max_heads=self.max_heads, affine=None)
        return None

    @property
    def extractor(self) -> Callable[..., jx.Result]:
        """The public function that does this job."""
        if self.replica:
            return jx.extract_replica
        if self.transformer:
            return jx.extract_transformer
        return jx.extract_heads if self.source.is_whole else jx.extract

    def open_layer(self, checkpoint: Checkpoint, layer: str | None) -> tuple[BlackBox, Origin]:
        """Returns part of the checkpoint as a black box, and its origin with a checksum."""
        target = self.source.open_target(checkpoint, layer, self.seed, self.transformer)
        details = {"distortions": self.distortions.given, "checksum": checksums.of_content(target)}
        origin = origin_of(target, self.source.path, **details)
        return target.black_box(self.source.dtype, self.source.digits), origin

    def run(self, box: BlackBox, journal: PathLike | None) -> jx.Result:
        """Extracts a black box, under the job's limits and distortions."""
        oracle = jx.Oracle.of(box, max_token_norm=self.source.max_token_norm, **self.source.limits)
        inputs = None if self.inputs is None else open_npy(files.absolute(self.inputs)).read()
        return self.extractor(
            self.distortions.apply(oracle, self.seed),
            inputs if self.replica else self.chosen_method(),
            seed=self.seed,
            max_queries=self.max_queries,
            tolerance=self.tolerance,
            journal=journal,
            progress=not self.running.quiet,
            throw=False,
        )
