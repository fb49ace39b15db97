"""quantize_ with the model, or the work, on a GPU."""

import copy

import families
import pytest
import torch
from reference import DTYPES
from torch import nn

from qsubclass import gptq_int4, quantize_

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(("home", "device"), [("cpu", "cuda"), ("cuda", None), ("cuda", "cpu")])
@pytest.mark.parametrize("family", [families.llama, families.t5, families.qwen3_moe])
def test_the_work_can_run_away_from_the_model(family, home, device):
    model = family()
    batches = [families.batch_for(model, *lengths) for lengths in [(20, 9), (20, 20), (30,) * 8]]
    expected = quantize_(copy.deepcopy(model), gptq_int4(32), calibration=batches)
    report = quantize_(model.to(home), gptq_int4(32), device=device, calibration=batches)
    assert {p.device.type for p in model.parameters()} == {home}
    assert [layer.tokens for layer in report] == [layer.tokens for layer in expected]
    assert [r.error for r in report] == pytest.approx([r.error for r in expected], rel=0.25)
    assert model(**{k: v.to(home) for k, v in batches[0].items()}).logits.isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_self_calibration_on_a_gpu(dtype):
    model = families.llama().to("cuda", dtype)
    assert all(layer.error < layer.rounding_error for layer in quantize_(model, gptq_int4(32)))


@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_gpu_memory_grows_with_neither_depth_nor_data(home):
    def peak(depth, count):
        model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(depth))).to(home)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        quantize_(
            model, gptq_int4(), device="cuda", calibration=list(torch.randn(count, 4096, 128))
        )
        return torch.cuda.max_memory_allocated() - before

    peak(1, 1)  # cuBLAS and cuSOLVER keep their workspaces
    assert max(peak(16, 4), peak(2, 64)) < 1.3 * peak(2, 4)
