"""What only the CUDA kernels and offload can get wrong."""

import ctypes
import math
import struct

import pytest
import torch
from torch.func import grad, vmap
from torch.optim import AdamW
from torch.utils._pytree import tree_leaves

import puremoe as pm
from puremoe.kernels import adam_offload, backend
from puremoe.kernels.cpu import library
from tests.kernels.test_gpu import no_synchronisation
from tests.pure.optim.runs import (
    BF16,
    F16,
    F32,
    F64,
    assert_near,
    assert_same,
    clone,
    ours,
    problem,
    theirs,
)

pytest.importorskip("cuda.bindings")
from puremoe.kernels.gpu import adam
from puremoe.kernels.runtime import driver, nvrtc

gpu = pytest.mark.gpu
either_way = pytest.mark.parametrize("donate", [False, True])

# Gradient, parameter and state: all that the default state and a state in the parameters' dtype
# lead to for the documented pairs.
VARIANTS = [(g, F32, F32) for g in (F32, F16, BF16)] + [(F64, F64, F64)]
VARIANTS += [(g, p, s) for p in (F16, BF16) for g in (p, F32) for s in (p, F32)]


@pytest.fixture(params=[(12000, 4096), (12010, 32_764)], ids=["r525", "r530"])
def room(request, monkeypatch):
    """For a launch's parameters, under that driver."""
    monkeypatch.setattr(driver, "_version", lambda: request.param[0])
    return request.param[1]


@gpu
@pytest.mark.parametrize("leaves", [38, 100, 200])
def test_any_driver_takes_a_long_table(room, leaves):
    params, history = problem([(5,)] * leaves, "cuda")
    actual, _ = ours(pm.adamw(0.1, max_grad_norm=1.0), params, history, donate=True)
    assert_near(actual, theirs(AdamW, params, history, lr=0.1, max_norm=1.0), 1e-5, 1e-6)


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=str)
@pytest.mark.parametrize("dtypes", VARIANTS, ids=str)
def test_the_kernels_compile(capability, dtypes):
    kernel = adam.kernel("update", adam.SHORT_CHUNK, 32_000, *dtypes, slots=7)
    code = nvrtc.cubin(kernel.file, kernel.defines, capability)
    names = "update", "pull_back", "sum_squares", "upload"
    assert all(f".text.{name}".encode() in code for name in names)


@pytest.mark.parametrize("leaves", [3, 37, 100, 400])  # With 37, the scalars overflow a parcel.
def test_the_launches_drive_the_cpus_kernels_to_the_same_result(monkeypatch, leaves, room):
    """Both backends compile the structs of adam.cuh, so this checks their packing without a GPU."""

    def launch(kernel, device, blocks, threads, first, second, *others):
        *results, parcel = others
        assert len(parcel) <= room - 96 and f"PARCEL_BYTES={len(parcel)}" in kernel.defines
        assert leaves < 400 or len(parcel) > 0.9 * room  # A long table gets all the room there is.
        assert leaves > 3 or len(parcel) < 4096
        held = ctypes.create_string_buffer(parcel)
        if kernel.name == "upload":
            return ctypes.memmove(first, held, 8 * second)

        def resolve(address):
            return address + ctypes.addressof(held) * (address < len(parcel))

        table, count, chunks = struct.unpack("3q", first)
        if kernel.name != "sum_squares":
            recipe = struct.unpack("8q", second)
            rest = [
                *map(resolve, recipe[:4]),
                *recipe[4:],
                2,
                2,
                2,
                *[x.data_ptr() for x in results],
            ]
        else:
            rest = [second.data_ptr(), 2]  # 2 stands for float32.
        chunk = int(dict(define.split("=") for define in kernel.defines)["CHUNK"])
        words = [resolve(table), count, chunks, blocks // chunks, chunk, 1, 0, *rest]
        function = getattr(library.load("portable"), f"puremoe_{kernel.name}")
        function(struct.pack(f"{len(words)}q", *words))

    params, history = problem([(20_001,)] + [(2,)] * leaves, steps=2)

    def trained(lr, **options):
        optimizer = pm.adamw(lr, eps=0.1, max_grad_norm=1.0)
        return torch.cat(ours(optimizer, params, history, **options)[0])

    def run():
        slope = torch.func.grad(lambda lr: trained(lr).square().sum())(torch.tensor(0.1))
        return trained(0.1, donate=True), slope

    expected = run()
    monkeypatch.setattr(adam, "launch", launch)
    monkeypatch.setattr(backend, "load", lambda *args, **options: adam)
    assert_near(run(), expected)


@gpu
@either_way
def test_one_launch_for_each_combination_of_dtypes(monkeypatch, donate):
    params, (grads,) = problem([(33,)] * 200, "cuda", 1)
    params[::2] = [p.bfloat16() for p in params[::2]]
    names, launch = [], adam.launch
    monkeypatch.setattr(adam, "launch", lambda k, *rest: (names.append(k.name), launch(k, *rest)))
    ours(pm.adamw([0.1, 0.2] * 100, max_grad_norm=1.0), params, [grads], donate=donate)
    assert names == ["sum_squares"] * 2 + ["update"] * 2


@gpu
@either_way
@pytest.mark.parametrize("leaves", [3, 700])  # The longer table does not fit one launch.
def test_a_whole_step_never_waits_and_replays_in_a_graph(donate, leaves):
    schedule = pm.cosine_schedule(0.1, total_steps=9, warmup_steps=2)
    optimizer = pm.adamw(schedule, max_grad_norm=1.0, decay_mask=[True] * (leaves - 1) + [False])

    def step(params, state, scale, grads):
        params, state = optimizer.step(params, grads, state, donate=donate, loss_scale=scale.value)
        return params, state, pm.update_loss_scale(scale, state.grad_norm, interval=2)

    params, history = problem([(5,)] * leaves, "cuda", 4, F16)
    history[1][0][0] = math.inf
    carried = (params, optimizer.init(params), pm.init_loss_scale(4.0, device="cuda"))
    expected, grads = clone(carried), clone(history[0])
    with no_synchronisation():
        for each in history:
            expected = step(*expected, each)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(*carried, grads)
    for each in history:
        torch._foreach_copy_(grads, each)
        graph.replay()
        for old, new in zip(tree_leaves(carried), tree_leaves(results), strict=True):
            old.copy_(new)
    assert_same(carried, expected)
    assert carried[1].count == 3


@gpu
@either_way
def test_a_table_longer_than_one_launch(donate):
    params, history = problem([(i % 11,) for i in range(700)], "cuda", 2)
    optimizer = pm.adamw(0.1)
    with no_synchronisation():
        actual, _ = ours(optimizer, params, history, donate=donate)
    assert_near(torch.cat(actual), torch.cat(theirs(AdamW, params, history, lr=0.1)))


@gpu
def test_a_leaf_of_more_than_two_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of GPU memory")
    p = torch.zeros(2**31 + 1, dtype=BF16, device="cuda")
    g = torch.ones_like(p)
    g[-1] = 2**15
    optimizer = pm.adam(0.1, state_dtype=BF16, skip_nonfinite=True)
    _, state = optimizer.step(p, g, optimizer.init(p), donate=True)
    assert_near(torch.stack(p.aminmax()), torch.full([2], -0.1), 2e-3)
    assert_near(state.grad_norm, torch.tensor(math.sqrt(2**31 + 2**30)))


@gpu
@either_way
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_offload_gives_the_bits_of_the_cpu(monkeypatch, donate, dtype):
    monkeypatch.setattr(adam_offload, "BUCKET_SIZE", 2**16)
    shapes = [(2**18,), (7,), (0,), (300, 300), (2**17 + 1,), (5,)]
    params, history = problem(shapes, "cuda", 4, dtype)
    params[3], history[2][1][0] = params[3].T, math.nan
    options = {"lr": [0.1, 0.2] * 3, "skip_nonfinite": True}
    on_host = [[x.cpu() for x in leaves] for leaves in (params, *history)]
    expected = ours(pm.adamw(**options), on_host[0], on_host[1:])

    optimizer = pm.adamw(**options, offload=True)
    state = optimizer.init(params)
    for grads in history:
        torch.cuda._sleep(10**7)  # The copies must wait for the gradients.
        params, state = optimizer.step(params, clone(grads), state, donate=donate)
    assert all(p.is_cuda for p in params)
    assert all(x.is_pinned() for x in tree_leaves(state[1:4]) if x.numel())
    assert_near((params, state[:4]), (expected[0], expected[1][:4]), 0, 0)


@gpu
def test_offload_under_transforms():
    params, history = problem([(33,), (4, 5)], "cuda")

    def loss(lr, offload):
        return sum(
            p.square().sum() for p in ours(pm.adamw(lr, offload=offload), params, history)[0]
        )

    rates = torch.tensor([0.1, 0.2], device="cuda")
    for f in vmap(loss, (0, None)), vmap(grad(loss), (0, None)):
        assert_near(f(rates, True), f(rates, False), 1e-4)


@gpu
def test_offloaded_members_keep_their_own_state():
    params, history = problem([(2, 33)], "cuda")

    def run(offload):
        return vmap(lambda *xs: ours(pm.adamw(0.1, offload=offload), *xs))(params, history)

    assert_near(run(True), run(False))


def test_offload_changes_nothing_for_cpu_parameters():
    params, history = problem([(5,)])
    assert_same(*(ours(pm.adamw(0.1, offload=x), params, history) for x in (False, True)))
