"""What PEFT's adapter_config.json says. Each option is used, has no effect, or is refused."""

import math
import re
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Self

import msgspec

from jax_extract.checkpoints.files.model_folder import ADAPTER_CONFIG
from jax_extract.checkpoints.files.tree import CheckpointError

MERGE_FIRST = "merge it with PEFT's merge_and_unload() first"
_RUN_LIVE = "load it with PEFT and use Oracle.from_torch"

_NO_EFFECT = {
    # These describe the adapter.
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type"),
    # These matter only in training, or to when and where the product is computed.
    *("inference_mode", "lora_dropout", "merge_weights", "runtime_config"),
    # These decide which whole arrays are saved, and every saved array is read.
    *("bias", "modules_to_save", "ensure_weight_tying"),
    # These tune init_lora_weights, use_qalora or megatron_config, which are judged in their place.
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    *("qalora_group_size", "megatron_core"),
}
_REFUSED = {
    "layer_replication": f"repeats layers of the base model; {_RUN_LIVE}",
    "alora_invocation_tokens": f"turns it on only after certain tokens; {_RUN_LIVE}",
    "arrow_config": f"chooses among several adapters for each token; {_RUN_LIVE}",
    "use_qalora": f"pools its inputs in groups; {_RUN_LIVE}",
    "use_bdlora": f"makes its factors block-diagonal; {MERGE_FIRST}",
    "kasa_config": f"cuts the rank of the base weights; {MERGE_FIRST}",
    "monteclora_config": f"adds a sampler to its factors; {MERGE_FIRST}",
    "velora_config": f"stores arrays for training beside its factors; {MERGE_FIRST}",
    "megatron_config": f"splits its factors between devices; {MERGE_FIRST}",
    "target_parameters": f"adapts parameters in place of modules; {MERGE_FIRST}",
    "enable_lora": f"adapts only parts of a fused matrix; {MERGE_FIRST}",
    "trainable_token_indices": f"replaces rows of named tables; {MERGE_FIRST}",
}
# The other ways to start an adapter, such as PiSSA and LoftQ, change the base weights too.
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")

_Finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]


class AdapterConfig(msgspec.Struct, frozen=True):
    """The options of a LoRA adapter that are used, under PEFT's names for them.

    The methods take a module's dotted name, as PEFT knows it.
    """

    r: _Finite | msgspec.UnsetType = msgspec.UNSET
    lora_alpha: _Finite | msgspec.UnsetType = msgspec.UNSET
    rank_pattern: dict[str, _Finite] | None = None
    alpha_pattern: dict[str, _Finite] | None = None
    use_rslora: bool | None = None
    use_dora: bool | None = None
    lora_bias: bool | None = None
    fan_in_fan_out: bool | None = None
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """Checks a file's options, and refuses an adapter that may do more than change matrices."""
        others = {name: each for name, each in options.items() if name not in cls.__struct_fields__}
        used = {name: each for name, each in options.items() if name not in others}
        _require_plain_lora(others)
        try:
            return msgspec.convert(used, cls)
        except (ValueError, msgspec.ValidationError) as error:
            raise CheckpointError(f"{ADAPTER_CONFIG} has a wrong value: {error}") from None

    def scale(self, module: str, rank: int) -> float | None:
        """Returns what multiplies the product of a module's factors, or None if that is not given.

        It is alpha ÷ rank, or alpha ÷ √rank for rank-stabilised LoRA.
        """
        option, stated_rank = self._number(module, "r", "rank_pattern")
        if stated_rank not in (msgspec.UNSET, rank):
            raise CheckpointError(
                f"{ADAPTER_CONFIG} gives {module} the rank {stated_rank:g} ({option}), and its "
                f"factors have rank {rank}"
            )
        _, alpha = self._number(module, "lora_alpha", "alpha_pattern")
        divisor = math.sqrt(rank) if self.use_rslora else rank
        return None if alpha is msgspec.UNSET else alpha / divisor

    def require_targeted(self, module: str) -> None:
        """Refuses factors for a module that the options leave out, since PEFT would drop them."""
        targets = self.target_modules
        if self._selects("exclude_modules", module):
            option = "exclude_modules"
        elif targets not in (None, "all-linear") and not self._selects("target_modules", module):
            option = "target_modules"
        elif isinstance(targets, list) and module not in targets and not self._in_layers(module):
            option = "layers_to_transform"
        else:
            return
        raise CheckpointError(
            f"its adapter has factors for {module}, which {option} in {ADAPTER_CONFIG} leaves "
            f"out; to merge them all the same, give --assume ignore={option}"
        )

    def _number(self, module: str, general: str, by_pattern: str) -> tuple[str, Any]:
        """Returns the name and the value of the option that gives a module its rank or its alpha.

        Args:
            general: The option for all modules, such as `r`.
            by_pattern: The option that overrules it for some, such as `rank_pattern`.
        """
        for pattern, number in (getattr(self, by_pattern) or {}).items():
            if _matches(by_pattern, rf"(.*\.)?({pattern})", module):
                return by_pattern, number
        return general, getattr(self, general)

    def _selects(self, option: str, module: str) -> bool:
        """Whether an option names the module: by one pattern, or in a list of ends of names."""
        value = getattr(self, option) or []
        if isinstance(value, str):
            return _matches(option, value, module)
        return any(f".{module}".endswith(f".{name}") for name in value)

    def _in_layers(self, module: str) -> bool:
        """Whether the module lies in one of the `layers_to_transform`."""
        if self.layers_to_transform in (None, []):
            return True
        lists = _any_of(self.layers_pattern or r"[^.]*")
        pattern = rf"(.*\.)?{lists}\.{_any_of(self.layers_to_transform)}\..*"
        return _matches("layers_pattern", pattern, module)


def _require_plain_lora(options: dict[str, Any]) -> None:
    """Refuses the adapter if one of these options, which merging leaves out, may matter."""
    if (kind := options.pop("peft_type", "LORA")) != "LORA":
        raise CheckpointError(f"its adapter's peft_type is {kind!r:.100}, and only LoRA is merged")
    start = options.pop("init_lora_weights", True)
    if str(start).lower() not in _PLAIN_STARTS:
        raise CheckpointError(
            f"its adapter gives init_lora_weights as {start!r:.100}, and such a start may change "
            f"the base weights; {MERGE_FIRST}"
        )
    for name, value in options.items():
        # PEFT writes every option that it has, and each feature is off at one of these values.
        is_off = value is None or value is False or value in ({}, [])
        # A list means rows of the token embeddings, which are no part of any black box.
        is_of_tokens = name == "trainable_token_indices" and isinstance(value, list)
        if is_off or is_of_tokens or name in _NO_EFFECT:
            continue
        if name in _REFUSED:
            raise CheckpointError(f"its adapter uses {name}, which {_REFUSED[name]}")
        raise CheckpointError(
            f"{ADAPTER_CONFIG} sets {name[:100]!r}, which is not understood; if that has no "
            f"effect, give --assume ignore={repr(name[:100])[1:-1]}, or else {MERGE_FIRST}"
        )


def _any_of(choices: Any) -> str:
    """Returns a pattern for one value, or for any in a list."""
    return f"({'|'.join(map(str, choices)) if isinstance(choices, list) else choices})"


def _matches(option: str, pattern: str, module: str) -> bool:
    try:
        return re.fullmatch(pattern, module) is not None
    except (re.error, OverflowError):
        raise CheckpointError(f"{option} in {ADAPTER_CONFIG} is no valid pattern") from None
