"""`experts_implementation="puremoe"`, beside transformers' own loops."""

import sys
from copy import copy
from types import MethodType, SimpleNamespace

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import puremoe as pm
from tests import matrix
from tests.helpers import output_and_gradients, poison_memory, randn, relative_errors
from tests.interop.models import DIM, HOOKED, VOCABULARY, tiny_model, transformers

pm.interop.transformers.register()

ACT2FN = transformers.activations.ACT2FN
TOKENS, WIDTH, COUNT = 9, 24, 4
# The models round to float32 in their norms and routers, whatever their dtype.
MODEL_TOLERANCE = 1e-5


def next_token_loss(model, params, tokens):
    logits = functional_call(model, params, (tokens[None],)).logits[0]
    return F.cross_entropy(logits[:-1], tokens[1:])


@pytest.mark.parametrize("family", HOOKED)
def test_logits_and_gradients_match_eager(family, device):
    model = tiny_model(family).to(device, torch.float64)
    params, tokens = dict(model.named_parameters()), torch.randint(VOCABULARY, (2, 7)).to(device)

    def run():
        return output_and_gradients(lambda p: functional_call(model, p, (tokens,)).logits, params)

    expected = run()
    model.set_experts_implementation("puremoe")
    with Calls() as calls:
        actual = run()
    assert "experts" in calls.names
    assert max(relative_errors(actual, expected)) < MODEL_TOLERANCE


@pytest.mark.filterwarnings("ignore:There is a performance drop.*scatter_")  # DeepSeek's router.
@pytest.mark.parametrize("family", HOOKED)
def test_per_example_gradients_match_a_loop_over_eager(family, device):
    model = tiny_model(family).to(device, torch.float64)
    params, tokens = dict(model.named_parameters()), torch.randint(VOCABULARY, (3, 7)).to(device)
    loop = [torch.autograd.grad(next_token_loss(model, {}, t), [*params.values()]) for t in tokens]
    model.set_experts_implementation("puremoe")
    mapped = vmap(grad(next_token_loss, 1), (None, None, 0))(model, params, tokens)
    assert max(relative_errors([*mapped.values()], [*matrix.stack(loop)])) < MODEL_TOLERANCE


def test_a_saved_model_loads_with_the_backend_and_generates(tmp_path):
    model, prompt = tiny_model("mixtral"), torch.randint(VOCABULARY, (2, 3))
    model.save_pretrained(tmp_path)
    ours = type(model).from_pretrained(tmp_path, experts_implementation="puremoe")
    with Calls() as calls:
        text = ours.generate(prompt, max_new_tokens=4, use_cache=True)
    assert "experts" in calls.names
    assert text.equal(model.generate(prompt, max_new_tokens=4, use_cache=True))


class Calls(TorchDispatchMode):
    """Records the operations that run, and the tensors that they are given."""

    def __init__(self):
        super().__init__()
        self.names, self.readers = [], {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view:
            self.names.append(op.overloadpacket.__name__)
            for x in tree_leaves(args):
                if isinstance(x, torch.Tensor):
                    self.readers.setdefault(x.data_ptr(), []).append(self.names[-1])
        return op(*args, **(kwargs or {}))


def experts_module(act="silu", gate=None, norm=False, **layout):
    """Experts with the hook's attributes, whose `eager` is a loop over the choices."""
    from transformers.integrations.moe import use_experts_implementation

    @use_experts_implementation(**layout)
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts = COUNT
            self.act_fn = ACT2FN[act] if isinstance(act, str) else act
            self.first = "gate_up_proj" if layout.get("has_gate", True) else "up_proj"
            outputs = WIDTH if self.first == "up_proj" else 2 * WIDTH
            for name, shape in (self.first, (outputs, DIM)), ("down_proj", (DIM, WIDTH)):
                stored = shape[::-1] if layout.get("is_transposed") else shape
                self.register_parameter(name, nn.Parameter(0.3 * torch.randn(COUNT, *stored)))
                if layout.get("has_bias"):
                    setattr(self, f"{name}_bias", nn.Parameter(torch.randn(COUNT, shape[0])))
            self.gains = nn.Parameter(torch.randn(COUNT, DIM)) if norm else None

        def _apply_post_expert_norm(self, rows, expert_ids):
            return F.normalize(rows, dim=-1) * self.gains[expert_ids]

        def project(self, name, x, e):
            weight = getattr(self, name)[e]
            y = x @ (weight if self.is_transposed else weight.T)
            return y + getattr(self, f"{name}_bias")[e] if self.has_bias else y

        def expert(self, x, e):
            pre = self.project(self.first, x, e)
            if not self.has_gate:
                hidden = self.act_fn(pre)
            elif self.is_concatenated:
                hidden = self._apply_gate(pre)
            else:
                opening, value = pre.unflatten(-1, (WIDTH, 2)).unbind(-1)
                hidden = self.act_fn(opening) * value
            y = self.project("down_proj", hidden, e)
            return self._apply_post_expert_norm(y, e) if norm else y

        def forward(self, x, ids, weights):
            shares = (weights * (ids == e) for e in range(COUNT))
            return sum(w.sum(-1, True) * self.expert(x, e) for e, w in enumerate(shares))

    if gate:
        Experts._apply_gate = gate
    module = Experts(SimpleNamespace(_experts_implementation="puremoe"))
    if norm:  # transformers 5.17 has no such argument.
        module.has_post_expert_norm = True
    return module.double()


def problem(module, device="cpu", choices=COUNT):
    """Our function and the loop's, of the parameters and of `(x, weights)`; and those two."""
    module.to(device)
    ids = torch.rand(TOKENS, choices).argsort()[:, :2].to(device)
    eager = copy(module)
    eager.config = SimpleNamespace(_experts_implementation="eager")

    def call(module):
        return lambda params, inputs: functional_call(module, params, (inputs[0], ids, inputs[1]))

    params = {name: value.detach() for name, value in module.named_parameters()}
    inputs = randn(TOKENS, DIM, device=device), randn(TOKENS, 2, device=device)
    return call(module), call(eager), params, inputs


def runs_fused(module, device="cpu", choices=COUNT):
    """Checks the output and every gradient against the loop's, too."""
    ours, loop, *args = problem(module, device, choices)
    poison_memory(device)
    with Calls() as calls:
        actual = output_and_gradients(ours, *args)
    torch.testing.assert_close(actual, output_and_gradients(loop, *args), rtol=1e-9, atol=1e-9)
    return "experts" in calls.names


def clamped_gate(self, pre):
    gate, up = pre.chunk(2, -1)
    return self.act_fn(gate.clamp(max=0.5)) * up


class ShiftedSiLU(nn.SiLU):
    def forward(self, x):
        return super().forward(x + 1)


FUSED = {
    "plain": {},
    "transposed": {"is_transposed": True},
    "biases": {"has_bias": True},
    "no gate": {"has_gate": False, "act": "relu2", "has_bias": True, "is_transposed": True},
    "alternating": {"is_concatenated": False, "is_transposed": True, "has_bias": True},
    "own gate": {"gate": clamped_gate},
}
UNFUSED = {
    "norm": {"norm": True, "has_bias": True},
    "learned activation": {"has_gate": False, "act": "prelu"},
}
LAYOUTS = FUSED | UNFUSED
SAYS_UNFUSED = pytest.mark.filterwarnings("ignore:puremoe. the activation runs unfused")


@SAYS_UNFUSED
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_attribute_is_honoured(name, device):
    assert runs_fused(experts_module(**LAYOUTS[name]), device) == (name in FUSED)


@pytest.mark.parametrize("name", ["biases", "norm"])
def test_choices_served_by_another_rank_are_skipped(name, device):
    module = experts_module(**LAYOUTS[name])
    module._is_expert_parallel = True
    assert runs_fused(module, device, choices=2 * COUNT) == (name in FUSED)


@pytest.mark.parametrize("has_gate", [True, False])
@SAYS_UNFUSED
def test_every_activation_without_parameters_is_fused(has_gate):
    others = {"F.silu": F.silu, "GELU": nn.GELU(), "tanh GELU": nn.GELU("tanh")}
    acts = {name: name for name in ACT2FN if name != "xielu"} | others | {"child": ShiftedSiLU()}
    fused = {name for name in acts if runs_fused(experts_module(acts[name], has_gate=has_gate))}
    assert acts.keys() - fused == {"prelu"}


PATCHES = {
    "gate method": lambda m: setattr(m, "_apply_gate", MethodType(clamped_gate, m)),
    "gate function": lambda m: setattr(m, "_apply_gate", lambda pre: clamped_gate(m, pre)),
    "another's gate": lambda m: setattr(m, "_apply_gate", experts_module("relu")._apply_gate),
    "forward": lambda m: setattr(m.act_fn, "forward", torch.tanh),
    "hook": lambda m: m.act_fn.register_forward_hook(lambda _, args, out: 2 * out),
    "backward hook": lambda m: m.act_fn.register_full_backward_hook(lambda _, g, __: (2 * g[0],)),
}


@pytest.mark.parametrize("patch", PATCHES)
def test_a_patch_after_the_first_call_is_honoured(patch):
    module = experts_module()
    assert runs_fused(module)
    PATCHES[patch](module)
    assert runs_fused(module) == ("hook" not in patch)


def test_a_hook_on_all_modules_sees_the_activation():
    module = experts_module()
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert not runs_fused(module)


@pytest.mark.parametrize("name", ["transposed", "norm"])
@pytest.mark.parametrize(
    "transform", ["jvp", "second_order", "vmap_of_grad", "compile", "compile_vmap_of_grad"]
)
def test_under_transforms(transform, name):
    matrix.check(transform, *problem(experts_module(**LAYOUTS[name]), choices=COUNT + 1))


@pytest.mark.parametrize("name", ["plain", "alternating", "norm"])
def test_only_our_kernels_read_the_weights(name):
    ours, _, params, inputs = problem(experts_module(**LAYOUTS[name]))
    with Calls() as calls:
        ours(params, inputs)
    readers = [calls.readers[params[key].data_ptr()] for key in ("gate_up_proj", "down_proj")]
    assert readers == [["experts" if name in FUSED else "grouped_matmul"]] * 2
    assert name not in FUSED or calls.names == ["lt", "sort", "experts"]


@pytest.mark.parametrize("name", ["plain", "alternating"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_with_float32_routing_weights(name, autocast, device):
    ours, loop, params, (x, weights) = problem(experts_module(**LAYOUTS[name]), device)
    dtype = torch.float32 if autocast else torch.bfloat16
    narrow = {key: value.to(dtype) for key, value in params.items()}

    def f(*args):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            return ours(*args)

    actual = output_and_gradients(f, narrow, (x.to(dtype), weights.float()))
    assert actual[0].dtype == dtype
    errors = relative_errors(actual, output_and_gradients(loop, params, (x, weights)))
    assert min(errors) > 1e-4 and max(errors) < 2e-2


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["plain", "biases", "alternating", "norm"])
def test_the_host_never_waits(name):
    from tests.kernels.test_gpu import no_synchronisation

    ours, _, *args = problem(experts_module(**LAYOUTS[name]), "cuda", COUNT + 1)
    step = grad(matrix.scalar(ours), (0, 1))
    first = step(*args)
    with no_synchronisation():
        second = step(*args)
    torch.testing.assert_close(second, first)


def test_no_tokens():
    module, ids = experts_module(), torch.zeros(0, 2, dtype=torch.long)
    module(randn(0, DIM), top_k_index=ids, top_k_weights=randn(0, 2)).sum().backward()
    assert not module.down_proj.grad.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.to(torch.float8_e4m3fn), "down_proj is torch.float8_e4m3fn"),
        (lambda w: w.to("meta"), "down_proj is on meta, but hidden_states is on cpu"),
        (lambda w: w.mT, r"down_proj has shape \[4, 24, 16\], but must be \[4, 16, 24\]"),
    ],
)
def test_weights_that_the_kernels_cannot_read_are_named(change, message):
    ours, _, params, inputs = problem(experts_module())
    with pytest.raises(ValueError, match=message):
        ours({**params, "down_proj": change(params["down_proj"])}, inputs)


def test_register_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers.integrations.moe", None)
    with pytest.raises(ImportError, match=r"puremoe\[transformers\]"):
        pm.interop.transformers.register()
