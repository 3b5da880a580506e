import math

import pytest
import torch
from torch.func import vmap

import puremoe as pm
from puremoe.kernels import backend
from puremoe.kernels.reference.random import _rounds
from tests import matrix
from tests.helpers import randn
from tests.matrix import compiled

# Philox-4x32-10's known answers, from the Random123 distribution: counter, key, result.
KNOWN = [
    ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    (
        "243f6a88 85a308d3 13198a2e 03707344",
        "a4093822 299f31d0",
        "d16cfe09 94fdcceb 5001e420 24126ea1",
    ),
]


def words(text):
    return [int(word, 16) for word in text.split()]


@pytest.mark.parametrize(("counter", "key", "result"), KNOWN)
def test_known_answers(counter, key, result):
    (c0, c1, c2, c3), (k0, k1) = words(counter), words(key)
    bits = _rounds(pm.key(k1 << 32 | k0), pm.key(c1 << 32 | c0), c3 << 32 | c2)
    assert [word & 0xFFFFFFFF for word in bits.tolist()] == words(result)


def test_the_first_draw_of_key_zero_is_the_first_known_answer(device):
    expected = [(word >> 8) / 2**24 for word in words(KNOWN[0][2])]
    assert pm.uniform(pm.key(0, device=device), [4]).tolist() == expected


@pytest.mark.gpu
def test_the_gpu_gives_the_cpus_bits():
    keys = pm.split(pm.key(2**64 - 5), 3)
    cpu, gpu = (backend.load("random", k.device).philox(k, 40_001, 2) for k in (keys, keys.cuda()))
    assert torch.equal(cpu, gpu.cpu())
    assert torch.equal(pm.uniform(keys[0], [99], device="cuda").cpu(), pm.uniform(keys[0], [99]))


def draws(key):
    child = pm.fold_in(pm.split(key, 2)[1], 7)
    return (
        pm.uniform(child, (3, 5)),
        pm.normal(key, [7], dtype=torch.float64),
        pm.bernoulli(key, 0.3, [9]),
        pm.randint(key, [4], -3, child % 5),
        pm.permutation(key, 6),
        pm.categorical(key, pm.normal(child, (2, 5))),
    )


@pytest.mark.transforms
def test_the_same_in_a_loop_under_vmap_and_compiled(device):
    keys = pm.split(pm.key(3, device=device), 4)
    looped = tuple(map(torch.stack, zip(*map(draws, keys), strict=True)))
    for f in vmap(draws), compiled(vmap(draws)):
        torch.testing.assert_close(f(keys), looped, rtol=0, atol=0)


@matrix.each_transform
@pytest.mark.covers("Keys: `randint`, `permutation` and `categorical`")
def test_draws_of_integers_under_transforms(transform):
    key = pm.key(5)
    picks, order = pm.randint(key, [4], 0, 3).tolist(), pm.permutation(key, 3).tolist()

    def f(a, b):
        certain = pm.categorical(key, 1e9 * b)
        return pm.permutation(key, a * b, dim=1)[:, pm.randint(key, [4], 0, 3)] * certain[:, None]

    def oracle(a, b):
        return (a * b)[:, [order[i] for i in picks]] * b.argmax(1, keepdim=True)

    matrix.check(transform, f, oracle, randn(2, 3), randn(2, 3))


@pytest.mark.transforms
def test_seeds_and_folded_numbers_can_be_mapped():
    mapped = vmap(lambda i: pm.fold_in(pm.key(i), i))(torch.arange(4))
    assert mapped.tolist() == [int(pm.fold_in(pm.key(i), i)) for i in range(4)]


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8], ids=str)
def test_folding_in_a_vector_uses_the_whole_key(dtype):
    folded = pm.fold_in(pm.key(0), torch.arange(3, dtype=dtype))
    assert folded.tolist() == [int(pm.fold_in(pm.key(0), i)) for i in range(3)]


def test_derived_keys_are_all_different():
    roots = [pm.key(seed) for seed in range(30)]
    derived = [pm.split(key, 30) for key in roots]
    derived += [vmap(pm.fold_in, (None, 0))(key, torch.arange(30)) for key in roots]
    assert len(torch.cat([*derived, torch.stack(roots)]).unique()) == 1830


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_distributions(dtype):
    n = 200_000
    uniform, normal = (f(pm.key(1), [n], dtype=dtype) for f in (pm.uniform, pm.normal))
    assert uniform.dtype == normal.dtype == dtype
    assert uniform.min() >= 0 and uniform.max() < 1 and normal.isfinite().all()
    for sample in uniform.double(), torch.special.ndtr(normal.double()):
        distance = (sample.sort().values - torch.linspace(0, 1, n)).abs().max()
        assert distance < 2 / math.sqrt(n) + torch.finfo(dtype).eps / 2  # Kolmogorov, p = 0.001.
        assert torch.corrcoef(torch.stack([sample[1:], sample[:-1]]))[0, 1].abs() < 0.01


def test_bernoulli_takes_a_tensor_of_chances():
    chances = torch.tensor([0.0, 0.25, 1.0])
    frequencies = pm.bernoulli(pm.key(0), chances.expand(10_000, 3)).float().mean(0)
    torch.testing.assert_close(frequencies, chances, atol=0.015, rtol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pm.key(1.5), "seed must be one 64-bit integer, but is 1.5"),
        (lambda: pm.split(0, 2), "split: key is 0; pass one key"),
        (lambda: pm.normal(pm.split(pm.key(0), 2)), r"key is a torch.int64 tensor \[2\]"),
        (lambda: pm.fold_in(pm.key(0), 0.5), "data must be an integer"),
        (lambda: pm.bernoulli(pm.key(0), 2), "p must be from 0 to 1"),
        (lambda: pm.bernoulli(pm.key(0), torch.ones(3), (2, 1)), r"broadcast to \[2, 1\]"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def assert_distributed(samples, probabilities):
    """Every count is within five standard deviations."""
    counts, expected = samples.bincount(minlength=len(probabilities)), len(samples) * probabilities
    assert ((counts.cpu() - expected).abs() <= 5 * (expected * (1 - probabilities)).sqrt()).all()


def test_randint(device):
    key = pm.key(0, device=device)
    assert_distributed(pm.randint(key, 60_000, -2, 4) + 2, torch.full([6], 1 / 6))
    assert_distributed(pm.randint(key, 40_000, 0, 2**62) >> 60, torch.full([4], 1 / 4))
    lows = torch.tensor([-100, 100], dtype=torch.int8, device=device)
    draws = pm.randint(key, (5000, 2), lows, 120)
    assert draws.amin(0).tolist() == [-100, 100] and draws.amax(0).tolist() == [119, 119]


def test_every_permutation_is_as_likely(device):
    orders = vmap(lambda key: pm.permutation(key, 3))(pm.split(pm.key(0, device=device), 12_000))
    assert (orders.sort().values == torch.arange(3, device=device)).all()
    assert_distributed(2 * orders[:, 0] + (orders[:, 1] > orders[:, 2]), torch.full([6], 1 / 6))
    x = torch.randn(2, 5, device=device)
    assert torch.equal(pm.permutation(pm.key(1), x, dim=1), x[:, pm.permutation(pm.key(1), 5)])


@pytest.mark.parametrize(("dtype", "shift"), [(torch.bfloat16, 0), (torch.float32, 2.0**23)])
def test_categorical(dtype, shift, device):
    logits = torch.tensor([[0, -math.inf, 2, -3], [1, 1, 1, 1]])
    draws = pm.categorical(pm.key(0), (logits.T + shift).to(device, dtype), (40_000, 2), dim=0)
    for samples, row in zip(draws.T, logits, strict=True):
        assert_distributed(samples, row.softmax(0))


@pytest.mark.parametrize(
    ("draw", "args", "message"),
    [
        (pm.randint, ([2], 3, 3), "high - low must be"),
        (pm.randint, ([2], 0, 3 * 2**60), "high - low must be"),
        (pm.randint, ([2], 0, torch.tensor([1, 0])), "high - low must be"),
        (pm.randint, ([], 0, torch.tensor([1, 2])), "must broadcast"),
        (pm.randint, ([2], 0, 2.5), "must be an integer"),
        (pm.permutation, (-1,), "at least 0"),
        (pm.permutation, (torch.tensor(3),), "no axis 0"),
        (pm.categorical, (torch.full([2], -math.inf),), "all of a row are -inf"),
        (pm.categorical, (torch.tensor([0, math.nan]),), "NaN"),
        (pm.categorical, (torch.zeros(3, 2), []), "must broadcast"),
    ],
)
def test_a_draw_that_cannot_be_right_is_refused(draw, args, message):
    with pytest.raises(ValueError, match=message):
        draw(pm.key(0), *args)
