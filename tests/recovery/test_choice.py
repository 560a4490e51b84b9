import pytest

import jax_extract as jx
from jax_extract.common.status import Failure
from jax_extract.recovery import choice
from jax_extract.recovery.driver import Ending


@pytest.mark.parametrize("has_norm", [False, True])
def test_a_fallbacks_own_limit_is_the_cause_only_if_no_other_method_could_read_the_layer(has_norm):
    """To isolation, clipping looks like a norm. Isolation by value then says whether it is one."""
    bent = Ending(jx.Isolation(), Failure(jx.Status.NOT_ATTENTION, "not linear"), normed=True)
    limit = Failure(jx.Status.TOO_MANY_HEADS, "too narrow")
    crowded = Ending(jx.IsolationByValue(), limit, normed=has_norm)
    assert choice.best([bent, crowded]) is (crowded if has_norm else bent)
