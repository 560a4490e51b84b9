"""How much memory this process may use."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

_SYSTEM = Path("/")


def limit() -> int:
    """Returns the machine's memory in bytes, or less inside a container or under a ulimit."""
    return min([psutil.virtual_memory().total, *_control_group_limits(), *_process_limits()])


def shortage(needed: float) -> str | None:
    """Says in words that so many bytes will not fit, or returns None if they will."""
    if needed <= (present := limit()):
        return None
    return (
        f"would need about {min(needed, 2**99) / 2**30:,.1f} GiB of memory, and this machine or "
        f"container has {present / 2**30:,.1f} GiB"
    )


def _process_limits() -> list[int]:
    if not hasattr(psutil, "RLIMIT_DATA"):
        return []
    kinds = (psutil.RLIMIT_DATA, psutil.RLIMIT_AS)
    return [soft for soft, _ in map(psutil.Process().rlimit, kinds) if soft > 0]


def _control_group_limits() -> Iterator[int]:
    """Yields Linux's limits on our control group and on each one above it, in versions 2 and 1."""
    groups = {"/"}
    with contextlib.suppress(OSError):
        for line in (_SYSTEM / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                groups |= {group, *map(str, Path(group).parents)}
    for group in groups:
        for file in (f"{group}/memory.max", f"memory/{group}/memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
                yield int((_SYSTEM / f"sys/fs/cgroup/{file}").read_text())
