import pytest
import torch

from puremoe.pure.primitive import batch_in_front, multilinear, primitive
from tests.matrix import check, each_transform


def opaque(f):
    """A kernel that torch cannot see into."""
    return lambda *xs: torch.from_numpy(f(*(x.detach().numpy() for x in xs))).contiguous()


product = multilinear(
    "test_product(Tensor a, Tensor b) -> Tensor",
    kernel=opaque(lambda a, b: a * b),
    fake=lambda a, b: a.new_empty(a.shape),
    batch=batch_in_front(lambda: product),
    transposes=(lambda g, a, b: product(g, b), lambda g, a, b: product(a, g)),
)

fused_cube = primitive(
    "test_cube(Tensor a) -> Tensor",
    kernel=opaque(lambda a: a**3),
    fake=lambda a: a.new_empty(a.shape),
    batch=batch_in_front(lambda: fused_cube),
    unfused=lambda a: product(a, product(a, a)),
)


@each_transform
def test_opaque_kernels_compose(transform):
    a, b = torch.randn(2, 3, 4, dtype=torch.float64)
    check(transform, lambda a, b: product(fused_cube(a), b), lambda a, b: a**3 * b, a, b)


def test_an_operand_is_saved_only_for_the_other_ones_gradient():
    a, b = torch.randn(3, requires_grad=True), torch.randn(3)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        product(a, b)
    assert [x.data_ptr() for x in saved] == [b.data_ptr()]


def test_a_changed_operand_is_noticed_in_backward():
    a, b = torch.randn(3, requires_grad=True), torch.randn(3)
    out = product(a, b)
    b.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
