"""Derivatives and transforms through a quantized weight equal those through its values."""

import pytest
import torch
import torch.nn.functional as F
from reference import DTYPES, assert_near, random_weight
from torch import func
from torch.autograd import forward_ad

from qsubclass import FallbackWarning, PlainLayout, int8_static, quantize_
from qsubclass.kernels import dense
from qsubclass.tensor import unfused

BIAS = torch.linspace(-1, 1, 24)
LAYERS = {
    "linear": lambda x, w: F.linear(x, w[0], BIAS),
    "conv1d": lambda x, w: torch.addmm(BIAS, x, w[0].t()),
    "experts": lambda x, w: torch.bmm(x.unsqueeze(1), w.mT),
}


def dual(f, x):
    with forward_ad.dual_level(), torch.no_grad():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


TRANSFORMS = {
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),))[1],
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "vmap": lambda f, x: func.vmap(f)(torch.stack([x, 2 * x])),
    "grad of vmap": lambda f, x: func.grad(lambda xs: func.vmap(f)(xs).sum())(x[None]),
    "vmap of grad": lambda f, x: func.vmap(func.grad(lambda x: f(x).sum()))(x[None]),
    "hessian": lambda f, x: func.hessian(lambda x: f(x).sum())(x),
    "double backward": lambda f, x: torch.autograd.functional.hvp(lambda x: f(x).sum(), x, x)[1],
    "dual": dual,
}


def experts(count=2, **how):
    weights, values = zip(*(random_weight(24, 64, 4, 32, **how) for _ in range(count)), strict=True)
    return torch.stack(weights), torch.stack(values).float()


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(layer, transform):
    x = torch.randn(2, 64) / 4
    ours, theirs = (
        TRANSFORMS[transform](lambda x, w=w: LAYERS[layer](x, w).sin(), x)
        for w in experts(act_order=True)
    )
    assert_near(ours, theirs, 1e-4)


def test_a_tangent_of_the_bias_alone():
    weight, x = random_weight(24, 64)[0], torch.randn(64)
    assert torch.equal(func.jacfwd(lambda bias: F.linear(x, weight, bias))(BIAS), torch.eye(24))


@pytest.mark.filterwarnings("error")
def test_vmap_of_a_lookup():
    (table, values), indices = random_weight(24, 64), torch.randint(24, (3, 5))
    assert_near(func.vmap(lambda rows: F.embedding(rows, table))(indices), values[indices])


def test_a_tangent_is_not_clamped_to_the_inputs_grid():
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 24)), torch.randn(8, 64)
    quantize_(model, int8_static(), calibration=[x])
    with pytest.warns(FallbackWarning, match="forward-mode"):
        tangent = func.jvp(model, (x,), (100 * x,))[1]
    assert_near(tangent, 100 * x @ model[0].weight.dequantize().T)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("product", [F.linear, lambda x, w: torch.mm(x, w.t())])
def test_sparse_inputs(layout, product):
    (weight, values), x = random_weight(24, 64), torch.randn(3, 64).relu()
    with pytest.warns(FallbackWarning, match="sparse"):
        assert_near(product(x.to_sparse(layout=layout), weight), x.double() @ values.T)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("has_bfloat16", [False, True])
@pytest.mark.parametrize(
    "how", [{"act_order": True}, {"bits": 8, "group_size": -1}, {"layout": PlainLayout()}]
)
def test_a_training_step_in_blocks_of_rows(dtype, has_bfloat16, how, monkeypatch):
    monkeypatch.setattr(unfused, "_VALUES_AT_ONCE", 2000)
    monkeypatch.setattr(dense, "_has_bfloat16", lambda: has_bfloat16)
    monkeypatch.setenv("QSUBCLASS_CPU_BFLOAT16", str(int(has_bfloat16)))
    weight, values = random_weight(50, 128, dtype=dtype, **how)
    x, grad = torch.randn(2, 40, 128, dtype=dtype), torch.randn(2, 40, 50, dtype=dtype)
    bias = torch.randn(50, dtype=dtype)
    y = F.linear(x.requires_grad_(), weight, bias)
    y.backward(grad)
    assert_near(y, x.double() @ values.T + bias)
    assert_near(x.grad, grad.double() @ values)


def test_the_gradient_of_grouped_rows():
    x, ends = torch.randn(8, 64, requires_grad=True), torch.tensor([3, 3, 8], dtype=torch.int32)
    ours, theirs = (
        torch.autograd.grad(torch._grouped_mm(x, w.mT, ends).sin().sum(), x)[0] for w in experts(3)
    )
    assert_near(ours, theirs, 1e-4)


def test_products_without_a_fused_form_dequantize():
    (weight, values), a, b = experts(), torch.randn(2, 24, 4), torch.randn(2, 4, 64)
    with pytest.warns(FallbackWarning, match="baddbmm"):
        assert_near(torch.baddbmm(weight, a, b, alpha=2), values + 2 * a @ b)
    with pytest.warns(FallbackWarning, match="mm"):
        assert_near(weight[0] @ weight[1].T, values[0] @ values[1].T)
