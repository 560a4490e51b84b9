"""Biases that a file holds and its model does not apply."""

from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.tree import CheckpointError
from jax_extract.checkpoints.layouts.config_values import Config, sections
from jax_extract.checkpoints.layouts.families import Biases

BIAS_SWITCHES = ("bias", "use_bias", "attention_bias", "qkv_bias", "use_qkv_bias", "enable_bias")
"""How configs with no model type say whether the queries have a bias."""


def is_applied(name: str, part: str, biases: Biases, config: Config, assume: Assumptions) -> bool:
    """Return whether a declared model applies the bias that its file holds under `name`.

    The library leaves out a bias that the config switches off. If the config is silent, as one
    written by hand may be, either it or the file is wrong, and the user is asked.
    """
    switched = part in biases.parts
    if config.switch(biases.option, biases.default) if switched else biases.others:
        return True
    if (switched and biases.option in config.options) or assume.ignores("bias"):
        return False
    remedy = f"set {biases.option} in its config, or " if switched else ""
    raise CheckpointError(
        f"it holds {name}, which its own library would not load; {remedy}give --assume "
        "ignore=bias to leave out such biases"
    )


def require_switched_on(config: Config) -> None:
    """Refuse a query's bias if a config with no model type says that there is none."""
    for name in BIAS_SWITCHES:
        values = [section[name] for section in sections(config.options) if name in section]
        if values and not any(values):
            raise CheckpointError(
                f"it holds biases, and its config turns {name} off; give --assume ignore={name} "
                "if they are applied"
            )
