"""What a sweep extracts: random layers, part of a checkpoint, or a user's function.

Each row of the log has its target's label, and trials under that label are not run again. So a
label must change when the target does. It ends with a checksum: of a checkpoint's content, or of a
function's answers to a few fixed sequences.
"""

import abc
import dataclasses
import hashlib
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np

from jax_extract.checkpoints.running.stacks import StackTarget
from jax_extract.checkpoints.running.target import Target
from jax_extract.common import memory
from jax_extract.disk import files
from jax_extract.engine import blackbox, progress
from jax_extract.experiments import checksums, fingerprints
from jax_extract.experiments.log import Log
from jax_extract.experiments.settings import Trial
from jax_extract.model.attention import Attention
from jax_extract.oracle import Oracle
from jax_extract_models import PaperAttention

_CHECKSUM_DIGITS = 8  # Two targets share so many hex digits by chance once in four billion times.
_COPIES = 3  # Random weights are held as drawn, in their dtype, and on the device.


@dataclasses.dataclass(kw_only=True)
class SweepTarget(abc.ABC):
    """The black boxes of a sweep's trials."""

    name: str = "random"  # Where it came from. Its label starts with this.
    widths: Sequence[int]
    heads: Sequence[int | None] = (None,)
    outputs: int | None = None
    is_whole: bool = False  # Whether it is a block or a model, of which only the heads are wanted.
    runs_in_mpmath: bool = False
    accepts: dict[str, Any]  # Limits such as `max_length`, as attributes of an `Oracle`.

    def __post_init__(self) -> None:
        blackbox.Interface(1, "float64", outputs=self.outputs, **self.accepts)  # Refuses bad ones.
        # Of these limits, only the length changes what can be recovered.
        longest = self.accepts.get("max_length")
        self.label_ending = f" up to {longest} tokens" if longest else ""

    def oracle(self, trial: Trial) -> tuple[Oracle, Any]:
        """Returns a trial's black box within its limits, and the true model if that is known."""
        box, truth = self.build(trial)
        return Oracle.of(box, max_token_norm=trial.max_token_norm, **self.accepts), truth

    @abc.abstractmethod
    def build(self, trial: Trial) -> tuple[blackbox.BlackBox, Any]:
        """Returns the same as `oracle`, with no limits."""

    @abc.abstractmethod
    def label(self, trials: list[Trial], log: Log) -> str:
        """Returns the label that this target has in a log, or a new one."""

    def _new_label(self, ending: str, log: Log) -> str:
        """Returns a label for new rows, with a notice if the log has rows of the same name."""
        name = _plain(self.name)
        if name + ending not in log.labels and any(each.startswith(name) for each in log.labels):
            progress.tell(f"{name} is not known to match its rows in the log, so it gets new ones.")
        return name + ending


class RandomLayers(SweepTarget):
    """Layers with N(0, 1) weights, drawn afresh for each seed."""

    def label(self, trials: list[Trial], log: Log) -> str:
        return (f"random {self.outputs} outputs" if self.outputs else "random") + self.label_ending

    def build(self, trial: Trial) -> tuple[blackbox.BlackBox, Attention]:
        width = trial.width
        heads = trial.heads or 1
        if shortage := memory.shortage(_COPIES * 8 * heads * width * (width + (self.outputs or 1))):
            raise ValueError(f"a target of width {width} with {heads} heads {shortage}")
        rng = np.random.default_rng([trial.seed, width, heads])
        dtype = blackbox.float_type("float64" if trial.digits else trial.precision)
        W = rng.standard_normal((heads, width, width)).astype(dtype)
        v = rng.standard_normal((heads, width, self.outputs or 1)).astype(dtype)
        params: dict[str, Any] = {"W": W, "v": v if self.outputs else v[..., 0]}
        truth = Attention(**params)
        if trial.digits:
            twin = PaperAttention(heads).twin({"params": params})
            return blackbox.from_mpmath(twin, width, trial.digits, None), truth
        return blackbox.from_jax(_paper_attention, params, width, dtype, self.outputs), truth


def _paper_attention(params: dict[str, Any], X: Any) -> Any:
    def one_output(v: Any) -> Any:
        return PaperAttention(len(v)).apply({"params": params | {"v": v}}, X)

    v = params["v"]
    return one_output(v) if v.ndim == 2 else jax.vmap(one_output, in_axes=2)(v)


@dataclasses.dataclass(kw_only=True)
class CheckpointPart(SweepTarget):
    """A layer, a block or the whole of a checkpoint. It is known by its content, under any name."""

    part: Target | StackTarget
    scope: str

    @classmethod
    def of(cls, part: Target | StackTarget, file_name: str, **fields: Any) -> Self:
        """Makes one whose shape is that of `part`."""
        if isinstance(part, StackTarget):
            layers = part.layers
            fields |= {"outputs": layers[0].width, "is_whole": True}
        else:
            layers = [part.layer]
            outputs = part.layer.outputs if part.readout is None else None
            fields |= {"outputs": outputs, "runs_in_mpmath": True}
        fields |= {"widths": [layers[0].width], "heads": [sum(each.heads for each in layers)]}
        return cls(name=f"{file_name}:{part.name}", part=part, **fields)

    def build(self, trial: Trial) -> tuple[blackbox.BlackBox, Any]:
        digits: Any = trial.digits
        return self.part.black_box(trial.precision, digits), self.part.truth(digits)

    def label(self, trials: list[Trial], log: Log) -> str:
        def after_name(checksum: str) -> str:
            answer = "vector" if self.outputs else "scalar"
            return f" {self.scope} {answer} {checksum[:_CHECKSUM_DIGITS]}{self.label_ending}"

        content = after_name(checksums.of_content(self.part))
        for label in log.labels:
            if label.endswith(content) or log.targets.get(label) == content:
                return label
        # Older logs have a checksum of the weights alone. The first content to resume such a label
        # is recorded for it, so that a later change of its config shows.
        weights = after_name(checksums.of_weights(self.part))
        for label in log.labels:
            if label.endswith(weights) and label not in log.targets:
                log.record_target(label, content)
                return label
        return self._new_label(content, log)


@dataclasses.dataclass(kw_only=True)
class UserFunction(SweepTarget):
    """A function from NumPy batches to answers. It is known by its name and its fingerprint."""

    ask: Callable[[np.ndarray], Any]

    def build(self, trial: Trial) -> tuple[blackbox.BlackBox, None]:
        return blackbox.from_batched(self.ask, trial.width, trial.precision, self.outputs), None

    def label(self, trials: list[Trial], log: Log) -> str:
        ending = (" whole" if self.is_whole else "") + self.label_ending
        # Older logs have labels with no checksum. Nothing shows which function gave their rows,
        # so no function matches them.
        own_name = re.compile(re.escape(_plain(self.name) + ending) + " [0-9a-f]+")
        found = self._fingerprint(trials)
        for label, recorded in log.targets.items():
            if own_name.fullmatch(label) and fingerprints.agree(recorded, found):
                log.record_target(label, found | recorded)
                return label
        checksum = hashlib.sha256(files.to_json(found).encode()).hexdigest()[:_CHECKSUM_DIGITS]
        label = self._new_label(f"{ending} {checksum}", log)
        log.record_target(label, found)
        return label

    def _fingerprint(self, trials: list[Trial]) -> fingerprints.Fingerprint:
        """Asks at each width and precision, within the loosest cap on tokens that a trial has."""
        by_cap = sorted(trials, key=lambda trial: trial.max_token_norm or math.inf)
        loosest = {(trial.width, trial.precision): trial for trial in by_cap}
        parts = (fingerprints.take(self.oracle(trial)[0]) for trial in loosest.values())
        return {sequence: answers for part in parts for sequence, answers in part.items()}


def _plain(label: str) -> str:
    """Escapes whatever a spreadsheet would quote, take for a formula or fail to encode."""
    return re.sub(r"[^\w./: ]", lambda c: f"%{ord(c[0]):x}", label, flags=re.ASCII).strip()
