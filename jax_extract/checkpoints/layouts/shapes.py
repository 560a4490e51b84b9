"""How a layer's matrices divide into heads, and whether its config agrees."""

from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.tree import CheckpointError
from jax_extract.checkpoints.layouts.axes import Outline, Shape, shape_of
from jax_extract.checkpoints.layouts.config_values import Config, sections
from jax_extract.checkpoints.layouts.families import Family

HEAD_COUNTS = ("num_attention_heads", "n_heads", "n_head", "num_heads", "encoder_attention_heads")
"""How configs with no model type give the number of heads."""


def shape_from(
    outline: Outline, family: Family, config: Config, assume: Assumptions, in_table: int | None
) -> Shape:
    """Return the layer's shape. `in_table` is the heads of its position bias, if it has one."""
    if outline.sizes:
        size = outline.sizes[0]
        heads = outline.inner[0] // size
    else:
        heads = _heads(family, config) or in_table or assume.heads or _ask_for_heads(family, config)
        size = _size(outline, family, config, heads)
    shape = shape_of(outline, size)
    if shape is None:
        raise CheckpointError(f"its matrices do not fit together as {heads} heads of size {size}")
    if assume.heads not in (None, heads, shape.heads):
        raise CheckpointError(f"it records {heads} heads, and not the {assume.heads} assumed")
    if family.is_declared:
        _require_declared_sizes(shape, family, config)
    return shape


def likeliest_shape(outline: Outline, config: Config) -> Shape | None:
    """Return a shape with which to list a layer that is refused anyway."""
    try:
        heads = _heads(Family(), config) or 1
    except CheckpointError:
        heads = 1
    size = outline.sizes[0] if outline.sizes else max(outline.inner[0] // heads, 1)
    return shape_of(outline, size) or shape_of(outline, 1)


def _heads(family: Family, config: Config) -> int | None:
    """Return the config's number of heads. Nested sections count only if they all agree."""
    if family.is_declared:
        name = next((name for name in family.sizes.heads if name in config.options), None)
        return config.whole(name, 0) or None
    top, *nested = (config._replace(options=each) for each in sections(config.options))
    for level in ([top], nested):
        counts = {each.whole(name, 0, nullable=True) for each in level for name in HEAD_COUNTS}
        if counts := counts - {0}:
            return counts.pop() if len(counts) == 1 else None
    return None


def _ask_for_heads(family: Family, config: Config) -> int:
    exists = config.options or config.path.is_file()
    lack = "does not give one value for" if exists else "is missing, so nothing gives"
    option = family.sizes.heads[-1]
    raise CheckpointError(
        f"{config.path} {lack} the number of heads ({option}); give --assume heads=N"
    )


def _size(outline: Outline, family: Family, config: Config, heads: int) -> int:
    """Return the size of a head. Pruning removes heads and keeps their size."""
    inner = outline.inner[0]
    names = family.sizes.head_size if family.is_declared else ("head_dim",)
    stated = config.whole(config.spelling(*names), 0)
    pruned = family.is_declared and config.options.get("pruned_heads")
    divided = outline.width if pruned or not names else inner
    if not stated and divided % heads:
        raise CheckpointError(
            f"{heads} heads ({family.sizes.heads[-1]}) do not divide its width of {divided}"
        )
    size = stated or divided // heads
    if family.is_declared and not stated and size != outline.width // heads:
        raise CheckpointError(
            f"{config.path} does not give the size of its heads ({names[-1]}), which is not their "
            "width divided by their number"
        )
    if inner > heads * size or (inner < heads * size and not pruned):
        options = ", ".join([family.sizes.heads[-1], *names[-1:]])
        raise CheckpointError(
            f"its matrices do not fit together as {heads} heads of size {size} ({options})"
        )
    return size


def _require_declared_sizes(shape: Shape, family: Family, config: Config) -> None:
    """Refuse arrays that the library could not load into the model that the config declares."""
    sizes = family.sizes
    found = {
        config.spelling(*sizes.width): shape.width,
        config.spelling(*sizes.key_heads): shape.key_heads,
    }
    for name, size in found.items():
        if config.whole(name, size) != size:
            raise CheckpointError(
                f"{config.path} gives {name} as {config.whole(name, size)}, and its arrays {size}"
            )
    wanted = 1 if family.one_key_head else shape.heads
    if not sizes.key_heads and shape.key_heads != wanted:
        option = " (multi_query)" if "multi_query" in family.switches else ""
        raise CheckpointError(
            f"its arrays have {shape.key_heads} heads of keys, and its config {wanted}{option}"
        )
