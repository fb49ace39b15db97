"""Two ranks on loopback. One pair of processes runs every check, since starting them is slow."""

import copy
import datetime
import os
import sys
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from reference import assert_near, linear_with, random_weight
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import qsubclass
from qsubclass import AffineQuantizedTensor

SCHEMES = {
    "PlainLayout": (3, 64, False),
    "CpuBlockedLayout": (4, 64, True),
    "TensorCoreTiledLayout": (4, 64, False),
    "MarlinLayout": (4, 128, True),
    "Int8PerChannelLayout": (8, -1, True),
}


def shard(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def mlp(name, hidden=256):
    def layer(n, k):
        return linear_with(
            random_weight(n, k, *SCHEMES[name], layout=getattr(qsubclass, name)())[0]
        )

    return nn.Sequential(layer(hidden, 100), nn.ReLU(), layer(30, hidden))


@torch.no_grad()
def check_layout(mesh, folder, name):
    model, x = mlp(name), torch.randn(2, 3, 100)
    expected, whole = model(x), [model[0].weight, model[2].weight]
    shard(model, mesh)
    for layer, weight in zip(model[::2], whole, strict=True):
        local = layer.weight.to_local()
        assert local.packing == weight.packing
        assert local.parts.codes.untyped_storage().nbytes() * 2 == weight.parts.codes.nbytes
        assert torch.equal(layer.weight.full_tensor().dequantize(), weight.dequantize())
    assert_near(model(x) + 0, expected)
    torch.compiler.reset()
    backend = "inductor" if name == "CpuBlockedLayout" else "aot_eager"
    assert_near(torch.compile(model, fullgraph=True, backend=backend)(x) + 0, expected)

    dcp.save(model.state_dict(), checkpoint_id=folder)
    sharded, unsharded = shard(mlp(name), mesh), mlp(name)
    if whole[1].unpack().group_size == -1:
        with pytest.raises(dcp.CheckpointException, match="share each row's scale"):
            dcp.load(unsharded.state_dict(), checkpoint_id=folder)
        unsharded[2].weight.parts.scales.copy_(whole[1].parts.scales)
    for other in (sharded, unsharded):
        dcp.load(other.state_dict(), checkpoint_id=folder)
        assert_near(other(x) + 0, expected)


@torch.no_grad()
def check_types(mesh, folder):
    def rounded(name, seed=0):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 32))
        qsubclass.quantize_(model, qsubclass.rounding(name, rotate=name != "q4_k"))
        return model

    for name in ("bell4", "q4_k", "nvfp4"):
        model, x = rounded(name), torch.randn(3, 256)
        expected = model(x)
        assert_near(shard(model, mesh)(x) + 0, expected)
        assert_near(fully_shard(rounded(name), mesh=mesh)(x), expected)
        mine = rounded(name, seed=dist.get_rank())
        assert_near(nn.parallel.DistributedDataParallel(mine)(x), expected)


def check_uneven_rows_and_replicas(mesh, folder):
    weight, dense = random_weight(37, 64, act_order=True)
    layer, x = linear_with(weight, bias=False), torch.randn(2, 64)
    parallelize_module(layer, mesh, ColwiseParallel(output_layouts=Replicate()))
    assert_near(layer(x) + 0, x.double() @ dense.T)
    mine = weight if dist.get_rank() == 0 else torch.empty_like(weight)
    assert torch.equal(distribute_tensor(mine, mesh).to_local().dequantize(), dense.float())


def check_cut_groups_are_refused(mesh, folder):
    with pytest.raises(ValueError, match="start at a multiple of 128"):
        shard(mlp("MarlinLayout", hidden=384), mesh)
    model = shard(nn.Sequential(nn.Linear(64, 192), nn.ReLU(), nn.Linear(192, 8)), mesh)
    with pytest.raises(ValueError, match=r"valid group sizes divide 96, such as \[32, -1\]"):
        qsubclass.quantize_(model, qsubclass.int4_weight_only(64))
    assert not isinstance(model[0].weight.to_local(), AffineQuantizedTensor)


def check_quantizing_shards(mesh, folder):
    for config in (qsubclass.int4_weight_only(), qsubclass.int8_weight_only()):
        models, x = [], torch.randn(3, 64)
        for sharded in (False, True):
            torch.manual_seed(1)
            model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 8))
            qsubclass.quantize_(shard(model, mesh) if sharded else model, config)
            models.append(model)
        assert isinstance(models[1][2].weight.to_local(), AffineQuantizedTensor)
        assert_near(models[1](x) + 0, models[0](x))


def check_dequantizing_shards(mesh, folder):
    model, x = shard(mlp("CpuBlockedLayout"), mesh), torch.randn(3, 100)
    expected = model(x) + 0
    qsubclass.dequantize_(model)
    assert not any(isinstance(p.to_local(), AffineQuantizedTensor) for p in model.parameters())
    assert_near(model(x) + 0, expected)


class Adapted(nn.Module):
    """A frozen weight with a trained low-rank update. A stack's experts are averaged."""

    def __init__(self, weight, transposed=False):
        super().__init__()
        n, k = weight.shape[-2:]
        self.weight, self.transposed = (
            nn.Parameter(weight.mT if transposed else weight, False),
            transposed,
        )
        self.update = nn.Sequential(nn.Linear(k, 4), nn.Linear(4, n))

    def forward(self, x):
        weight = self.weight if self.transposed else self.weight.mT
        y = x @ weight if weight.dim() == 2 else sum(x @ expert for expert in weight)
        return y.tanh() + self.update(x)


def adapted(name="CpuBlockedLayout"):
    """Even and uneven rows, act-order, experts, a transpose, and fewer rows than ranks."""

    def weight(n, k, **how):
        return random_weight(n, k, *SCHEMES[name], layout=getattr(qsubclass, name)(), **how)[0]

    return nn.Sequential(
        Adapted(weight(256, 100)),
        Adapted(weight(37, 256), transposed=True),
        Adapted(weight(201, 37)),
        Adapted(weight(70, 201, act_order=True)),
        Adapted(torch.stack([weight(20, 70) for _ in range(3)])),
        Adapted(weight(1, 20)),
    )


def assert_trains_alike(model, single):
    x = torch.randn(2, 3, 100)
    for _ in range(2):
        y, expected = model(x[dist.get_rank()]), single(x.flatten(0, 1))
        assert_near(y, expected.chunk(2)[dist.get_rank()], 1e-4)
        y.square().mean().backward()
        expected.square().mean().backward()
    for ours, theirs in zip(model.parameters(), single.parameters(), strict=True):
        if theirs.requires_grad:
            grad = ours.grad.full_tensor() if hasattr(ours.grad, "full_tensor") else ours.grad
            assert_near(grad + 0, theirs.grad, 1e-3)


def check_ddp(mesh, folder):
    single, other = adapted(), adapted()
    model = other if dist.get_rank() else copy.deepcopy(single)  # the first rank's weights win
    assert_trains_alike(nn.parallel.DistributedDataParallel(model), single)
    assert all(isinstance(layer.weight, AffineQuantizedTensor) for layer in model)


def check_fsdp(mesh, folder, name):
    single = adapted(name)
    model = copy.deepcopy(single)
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    assert_trains_alike(model, single)
    assert model[0].weight.to_local().nbytes * 2 == single[0].weight.nbytes
    for layer, whole in zip(model, single, strict=True):
        assert layer.weight.to_local().packing == whole.weight.packing
        assert torch.equal(layer.weight.full_tensor().dequantize(), whole.weight.dequantize())
    model.load_state_dict(model.state_dict())
    x = torch.randn(2, 100)
    assert_near(model(x), single(x), 1e-4)


def check_fsdp_mixed_precision(mesh, folder):
    model, x = mlp("CpuBlockedLayout"), torch.randn(2, 100)
    expected = model(x)
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    assert_near(model(x), expected, 2e-2)


def check_fsdp_comes_last(mesh, folder):
    model, x = fully_shard(nn.Sequential(nn.Linear(64, 64)), mesh=mesh), torch.randn(2, 64)
    weight = model[0].weight
    with pytest.raises(ValueError, match="FSDP manages '0'"):
        qsubclass.quantize_(model, qsubclass.int4_weight_only())
    assert model[0].weight is weight
    assert_near(model(x), nn.functional.linear(x, weight.full_tensor(), model[0].bias))
    with pytest.raises(ValueError, match="FSDP manages '0'"):
        qsubclass.dequantize_(fully_shard(mlp("PlainLayout"), mesh=mesh))


CHECKS = {
    **{name: (check_layout, name) for name in SCHEMES},
    "types": (check_types,),
    "uneven": (check_uneven_rows_and_replicas,),
    "refusals": (check_cut_groups_are_refused,),
    "dtensor_weights": (check_quantizing_shards,),
    "dequantize": (check_dequantizing_shards,),
    "ddp": (check_ddp,),
    **{f"fsdp_{name}": (check_fsdp, name) for name in SCHEMES},
    "fsdp_mixed_precision": (check_fsdp_mixed_precision,),
    "fsdp_comes_last": (check_fsdp_comes_last,),
}


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    warnings.filterwarnings("error", ".*has no packed form", qsubclass.FallbackWarning)
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, 2, rank)
    mesh = init_device_mesh("cpu", (2,))
    for name, (check, *arguments) in CHECKS.items():
        torch.manual_seed(0)
        try:
            check(mesh, folder / name, *arguments)
            outcome = "passed"
        except (Exception, pytest.fail.Exception, dcp.CheckpointException):
            outcome = traceback.format_exc()
        (folder / f"{name}.{rank}").write_text(outcome)
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(run_rank, (folder,), nprocs=2)
    return folder


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.slow
def test_two_ranks(outcomes, name):
    for rank in range(2):
        outcome = (outcomes / f"{name}.{rank}").read_text()
        assert outcome == "passed", outcome
