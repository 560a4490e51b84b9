"""`from_torch` against the untouched module's own call, for modules of the user's own."""

import copy
import threading
import types

import numpy as np
import pytest

import jax_extract as jx

pytestmark = pytest.mark.download
X = np.random.default_rng(0).normal(size=(3, 7, 8))


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def encoder(torch, kind=None, **options):
    return (kind or torch.nn.TransformerEncoderLayer)(8, 2, 16, dropout=0.5, **options)


def function(torch, fn, **parts):
    """A module with these attributes, whose forward is `fn(self, X)`."""
    module = type("Custom", (torch.nn.Module,), {"forward": fn})()
    for name, part in parts.items():
        setattr(module, name, part)
    return module


def assert_same(torch, module, own=None, atol=2e-5, **options):
    """Wraps the module as it is, and only then puts it in evaluation mode for its own call."""
    before = copy.deepcopy({name: each.detach() for name, each in module.state_dict().items()})
    modes = [part.training for part in module.modules()]
    oracle = jx.Oracle.from_torch(module, width=8, **options)
    answers = oracle(X)
    assert [part.training for part in module.modules()] == modes
    torch.testing.assert_close(dict(module.state_dict()), before, rtol=0, atol=0)
    module.eval()
    own = own or (lambda X: module(X)[:, -1])
    wanted = own(torch.tensor(X).float()).detach().numpy()
    np.testing.assert_allclose(answers, wanted, atol=atol)
    np.testing.assert_allclose(oracle(X[:1]), wanted[:1], atol=atol)
    assert oracle(X[:, :1]).shape == answers.shape


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_complex_buffer_stays_complex(torch, dtype):
    def forward(self, X):
        turned = torch.view_as_complex(X.unflatten(-1, (4, 2))) * self.turns[: X.shape[1]]
        return self.layer(torch.view_as_real(turned).flatten(-2))

    module = function(torch, forward, layer=encoder(torch, batch_first=True))
    module.register_buffer("turns", torch.polar(torch.ones(9, 4), torch.randn(9, 4)))
    assert_same(torch, module, dtype=dtype)


def test_a_buffer_keeps_its_digits_unless_the_model_needs_them_cut(torch):
    def forward(self, X):
        return self.linear(X.cumsum(1) / 4) + torch.cos(1000 * self.angles).to(X.dtype)

    module = function(torch, forward, linear=torch.nn.Linear(8, 8))
    module.register_buffer("angles", torch.rand(8))
    assert_same(torch, module, dtype="bfloat16", atol=0.03)
    module = function(torch, lambda self, X: self.linear(X @ self.mix), linear=module.linear)
    module.mix = torch.eye(8)
    assert_same(torch, module, dtype="bfloat16", atol=0.03)
    assert_same(torch, module)


def test_the_axes_are_found_by_experiment(torch):
    class Subclass(torch.nn.TransformerEncoderLayer):
        pass

    class Attention(torch.nn.MultiheadAttention):
        def forward(self, X):
            return super().forward(X, X, X)[0][-1].squeeze()

    def turn():
        return function(torch, lambda _, X: X.transpose(0, 1))

    subclass = encoder(torch, Subclass)
    assert_same(torch, subclass, lambda X: subclass(X.transpose(0, 1))[-1])
    assert_same(torch, torch.nn.Sequential(turn(), encoder(torch), turn()))
    one_way = torch.nn.Sequential(turn(), encoder(torch))
    assert_same(torch, one_way, lambda X: one_way(X)[-1])
    pooled = Attention(8, 2)
    assert_same(torch, pooled, lambda X: pooled(X.transpose(0, 1)))
    unbatched = function(torch, lambda _, X: torch.mm(X, X.T).softmax(1) @ X)
    assert_same(torch, unbatched, lambda X: torch.stack([unbatched(x)[-1] for x in X]))


def test_a_module_that_mixes_its_batch_gets_one_sequence_at_a_time(torch):
    module = function(torch, lambda _, X: X - X.mean((0, 1)))
    assert_same(torch, module, lambda X: torch.cat([module(x[None])[:, -1] for x in X]))


@pytest.mark.parametrize("way", ["closure", "default", "method", "global"])
def test_a_patched_forward_runs_on_the_copy(torch, way):
    module = encoder(torch, batch_first=True)
    old = module.forward
    module.forward = {
        "closure": lambda X: 2 * old(X),
        "default": lambda X, old=old: 2 * old(X),
        "method": types.MethodType(lambda self, X: 2 * old(X), module),
        "global": eval("lambda X: 2 * old(X)", {"old": old}),
    }[way]
    assert_same(torch, module)


def test_an_autocast_round_the_caller_does_not_lower_the_precision(torch):
    module = encoder(torch).eval()
    wanted = module(torch.tensor(X).float().transpose(0, 1))[-1].detach()
    with torch.autocast("cpu", torch.bfloat16):
        answers = jx.Oracle.from_torch(module, width=8, dtype="float32")(X)
    np.testing.assert_allclose(answers, wanted, atol=1e-5)


@pytest.mark.parametrize("cause", ["autocast", "cast", "draw"])
def test_a_module_that_fixes_its_own_precision_is_refused_in_another(torch, cause):
    def drawing(self, X):
        key = torch.Generator().manual_seed(0)
        return X.cumsum(1) @ torch.randn(8, 8, generator=key, dtype=X.dtype)

    forward = {
        "autocast": torch.autocast("cpu")(lambda self, X: self.linear(X.cumsum(1)).float()),
        "cast": lambda self, X: self.linear(X.cumsum(1).float()),
        "draw": drawing,
    }[cause]
    module = function(torch, forward, linear=torch.nn.Linear(8, 8))
    with pytest.raises(ValueError, match='Pass dtype="float32"'):
        jx.Oracle.from_torch(module, width=8)
    assert_same(torch, module, dtype="float32")


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "change",
    ["weight norm", "parametrised", "spectral", "pruned", "lock", "script", "fx", "compiled"],
)
def test_modules_that_are_hard_to_copy(torch, change):
    from torch.nn.utils import parametrizations, prune

    linear = torch.nn.Linear(8, 8)
    module = torch.nn.Sequential(linear, encoder(torch, batch_first=True))
    if change == "script":
        module = torch.jit.script(module)
    elif change == "fx":
        module = torch.fx.symbolic_trace(module)
    else:
        {
            "weight norm": lambda: torch.nn.utils.weight_norm(linear),
            "parametrised": lambda: parametrizations.weight_norm(linear),
            "spectral": lambda: torch.nn.utils.spectral_norm(linear),
            "pruned": lambda: prune.l1_unstructured(linear, "weight", 0.5),
            "lock": lambda: setattr(module, "lock", threading.Lock()),
            "compiled": lambda: linear.compile(backend="eager"),
        }[change]()
    assert_same(torch, module)


def test_hooks_act_on_the_copy_and_leave_the_original_alone(torch):
    class Steering:
        def __init__(self):
            self.matrix = torch.randn(8, 8)

        def hook(self, part, inputs, output):
            return output @ self.matrix

    def keep(part, inputs, output):
        part.kept = output
        part.history.append(output)

    module = torch.nn.Sequential(torch.nn.Linear(8, 8), encoder(torch, batch_first=True))
    module[0].history = []
    module[0].register_forward_hook(keep)
    module[0].register_forward_hook(Steering().hook)
    module(torch.ones(1, 2, 8))
    kept = module[0].kept
    jx.Oracle.from_torch(module, width=8)(X)
    assert module[0].kept is kept
    assert len(module[0].history) == 1
    assert_same(torch, module)


def test_a_module_whose_state_lies_outside_it_is_sent_to_from_batched(torch):
    calls = iter(range(1, 1000))
    module = function(torch, lambda _, X: X.cumsum(1) * (1 if next(calls) < 13 else 2))
    with pytest.raises(ValueError, match=r"off the module's own.*from_batched"):
        jx.Oracle.from_torch(module, width=8)


def test_the_comparison_takes_few_calls_and_keeps_to_the_declared_limits(torch):
    seen = []

    class Watched(torch.nn.Module):
        def forward(self, X):
            seen.append((len(X), X.norm(dim=-1).max()))
            return X.cumsum(1)

    jx.Oracle.from_torch(Watched(), width=8, max_token_norm=0.5, max_batch=4)
    batches, norms = zip(*seen, strict=True)
    assert len(seen) <= 20
    assert max(batches) <= 4
    assert max(norms) <= 0.5


def test_nan_is_left_for_the_extraction_to_name(torch):
    oracle = jx.Oracle.from_torch(function(torch, lambda _, X: X * torch.nan), width=8)
    assert jx.extract(oracle, throw=False).status is jx.Status.NON_FINITE_ANSWER
