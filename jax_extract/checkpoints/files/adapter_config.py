"""What PEFT's adapter_config.json says. Each option is used, has no effect, or is refused."""

import dataclasses
import math
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.tree import CheckpointError
from jax_extract.disk.files import read_json

ADAPTER_CONFIG = "adapter_config.json"

_MERGE_FIRST = "merge it with PEFT's merge_and_unload() first"
_RUN_LIVE = "load it with PEFT and use Oracle.from_torch"

_SWITCHES = ("use_rslora", "use_dora", "lora_bias", "fan_in_fan_out")
_USED = {
    *_SWITCHES,
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    "trainable_token_indices",
}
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
    "use_bdlora": f"makes its factors block-diagonal; {_MERGE_FIRST}",
    "kasa_config": f"cuts the rank of the base weights; {_MERGE_FIRST}",
    "monteclora_config": f"adds a sampler to its factors; {_MERGE_FIRST}",
    "velora_config": f"stores arrays for training beside its factors; {_MERGE_FIRST}",
    "megatron_config": f"splits its factors between devices; {_MERGE_FIRST}",
    "target_parameters": f"adapts parameters in place of modules; {_MERGE_FIRST}",
    "enable_lora": f"adapts only parts of a fused matrix; {_MERGE_FIRST}",
}
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
"""The other ways to start an adapter, such as PiSSA and LoftQ, change the base weights too."""


@dataclasses.dataclass(frozen=True)
class AdapterConfig:
    """The options of a LoRA adapter. They are empty if there is no file.

    Methods take a module's dotted name, as PEFT knows it, and raise if the options are at fault.
    """

    options: Mapping[str, Any]

    @classmethod
    def read(cls, folder: Path, assume: Assumptions) -> Self:
        """Return the options in the folder, without those that the user ignores."""
        path = folder / ADAPTER_CONFIG
        options = read_json(path) if path.is_file() else {}
        return cls({name: each for name, each in options.items() if not assume.ignores(name)})

    def require_mergeable(self) -> None:
        """Refuse an adapter that may do more than replace each matrix by another."""
        kind = self.options.get("peft_type", "LORA")
        if kind != "LORA":
            raise CheckpointError(
                f"its adapter's peft_type is {_shown(kind)}, and only LoRA ('LORA') is merged"
            )
        for name, value in self.options.items():
            # PEFT writes every option that it has, and each feature is off at one of these values.
            is_off = value is None or value is False or value in ({}, [])
            if is_off or name in _USED or name in _NO_EFFECT:
                continue
            if name in _REFUSED:
                raise CheckpointError(f"its adapter uses {name}, which {_REFUSED[name]}")
            raise CheckpointError(
                f"{ADAPTER_CONFIG} sets {_shown(name)}, which is not understood; if that has no "
                f"effect, give --assume ignore={_shown(name)[1:-1]}, or else {_MERGE_FIRST}"
            )
        start = self.options.get("init_lora_weights", True)
        if (start.lower() if isinstance(start, str) else start) not in _PLAIN_STARTS:
            raise CheckpointError(
                f"its adapter gives init_lora_weights as {_shown(start)}, and such a start may "
                f"change the base weights; {_MERGE_FIRST}"
            )
        # A list means rows of the token embeddings, which are no part of any black box.
        if not isinstance(self.options.get("trainable_token_indices") or [], list):
            raise CheckpointError(
                "its adapter uses trainable_token_indices to replace rows of named tables; "
                + _MERGE_FIRST
            )
        for name in _SWITCHES:
            self.switch(name)

    def switch(self, name: str) -> bool:
        """Return whether an option is on."""
        if self.options.get(name) not in (True, False, None):
            raise self._wrong(name, "true or false")
        return bool(self.options.get(name))

    def scale(self, module: str, rank: int) -> float | None:
        """Return what multiplies the product of a module's factors, or None if that is not given.

        It is alpha ÷ rank, or alpha ÷ √rank for rank-stabilised LoRA.
        """
        option, stated_rank = self._number(module, "r", "rank_pattern")
        if stated_rank not in (None, rank):
            raise CheckpointError(
                f"{ADAPTER_CONFIG} gives {module} the rank {stated_rank:g} ({option}), and its "
                f"factors have rank {rank}"
            )
        _, alpha = self._number(module, "lora_alpha", "alpha_pattern")
        if alpha is None:
            return None
        return alpha / (math.sqrt(rank) if self.switch("use_rslora") else rank)

    def require_targeted(self, module: str) -> None:
        """Refuse factors for a module that the options leave out, since PEFT would drop them."""
        targets = self.options.get("target_modules")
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

    def _number(self, module: str, general: str, by_pattern: str) -> tuple[str, float | None]:
        """Return which of the two options applies to the module, and the number that it gives."""
        patterns = self.options.get(by_pattern) or {}
        if not isinstance(patterns, dict):
            raise self._wrong(by_pattern, "an object from patterns to numbers")
        option, value = general, self.options.get(general)
        for pattern, own in patterns.items():
            if self._matches(by_pattern, rf"(.*\.)?({pattern})", module):
                option, value = by_pattern, own
                break
        if option == general and general not in self.options:
            return option, None
        if not (isinstance(value, int | float) and abs(value) <= sys.float_info.max):
            raise self._wrong(option, "a number" if option == general else "made of numbers")
        return option, float(value)

    def _selects(self, option: str, module: str) -> bool:
        """A string is a pattern for the whole name, and a list holds names or their ends."""
        value = self.options.get(option) or []
        if isinstance(value, str):
            return self._matches(option, value, module)
        if not isinstance(value, list):
            raise self._wrong(option, "a pattern or a list of names")
        return any(f".{module}".endswith(f".{name}") for name in value)

    def _in_layers(self, module: str) -> bool:
        layers = self.options.get("layers_to_transform")
        if layers in (None, []):
            return True
        lists = self.options.get("layers_pattern") or r"[^.]*"
        for name in lists if isinstance(lists, list) else [lists]:
            for index in layers if isinstance(layers, list) else [layers]:
                if self._matches("layers_pattern", rf"(.*\.)?({name})\.{index}\..*", module):
                    return True
        return False

    def _matches(self, option: str, pattern: str, module: str) -> bool:
        try:
            return re.fullmatch(pattern, module) is not None
        except (re.error, OverflowError):
            raise self._wrong(option, "made of valid regular expressions") from None

    def _wrong(self, name: str, wanted: str) -> CheckpointError:
        shown = _shown(self.options[name])
        return CheckpointError(f"{ADAPTER_CONFIG} gives {name} as {shown}; it must be {wanted}")


def lone_adapter(where: object, config: Path) -> CheckpointError:
    """Return the refusal of an adapter that lacks its base model. `config` may be missing."""
    base = read_json(config).get("base_model_name_or_path") if config.is_file() else None
    named = f" ({_shown(base)})" if base else ""
    return CheckpointError(
        f"{where} holds only an adapter; put its files and those of its base model{named} in one "
        "folder, as `hf download NAME --local-dir FOLDER` does, and give that folder"
    )


def _shown(value: object) -> str:
    """Return a value from the file as it goes into a message: quoted, short and on one line."""
    return repr(value[:100]) if isinstance(value, str) else repr(value)[:100]
