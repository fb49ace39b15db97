"""Calibration is the same on every host, and leaves the process as it found it."""

import copy
import functools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from families import assert_equal_weights
from hessians import assert_same_hessians, gram, record
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from qsubclass import gptq_auto, gptq_int4, gptq_intx, quantize_
from qsubclass.calibration import state
from qsubclass.kernels import dense


@pytest.mark.parametrize("config", [gptq_intx(8), gptq_int4(), gptq_auto(7)], ids=repr)
def test_bfloat16_instructions_change_nothing_for_a_float32_model(config, monkeypatch):
    model = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 128))
    model[0].bias.data -= 100 * model[0].weight.data.sum(1)
    twin, batches = copy.deepcopy(model), [torch.randn(512, 128) + 100 for _ in range(2)]
    for one, offered in ((model, True), (twin, False)):
        monkeypatch.setattr(dense, "_has_bfloat16", lambda offered=offered: offered)
        quantize_(one, config, calibration=batches)
    assert_equal_weights(model, twin)


class Precision:
    def __enter__(self):
        self.before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high")

    def __exit__(self, *error):
        torch.set_float32_matmul_precision(self.before)


CONTEXTS = {
    "attention": (
        lambda: sdpa_kernel(SDPBackend.FLASH_ATTENTION),
        torch.backends.cuda.math_sdp_enabled,
    ),
    "cudnn": (torch.backends.cudnn.flags, lambda: torch.backends.cudnn.enabled),
    "mkldnn": (torch.backends.mkldnn.flags, lambda: torch.backends.mkldnn.enabled),
    "autocast": (
        lambda: torch.autocast("cpu", cache_enabled=False),
        torch.is_autocast_cache_enabled,
    ),
    "precision": (Precision, torch.get_float32_matmul_precision),
}


@pytest.mark.parametrize("name", CONTEXTS)
def test_a_forwards_settings_stay_its_own(name):
    (context, read), seen = CONTEXTS[name], []

    class Model(nn.Sequential):
        def forward(self, x):
            with context():
                x = self[0](x).float()
                seen.append(("inside", read()))
            x = self[1](x) + torch.randn(8)
            seen.append(("outside", read()))
            return x

    model, batches = Model(nn.Linear(8, 8), nn.Linear(8, 8)), [torch.randn(n, 8) for n in (5, 6, 7)]
    before, random = read(), torch.get_rng_state()
    with context():
        inside = read()
    quantize_(model, gptq_int4(), calibration=batches)
    assert inside != before == read() and set(seen) == {("inside", inside), ("outside", before)}
    assert torch.equal(random, torch.get_rng_state())
    assert "__getattribute__" not in vars(nn.Module)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_batches_of_many_lengths_keep_to_the_memory():
    code = """
import re, torch, qsubclass
from torch import nn
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
model, before = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256)), peak()
batches = [torch.randn(1, length, 256) for length in range(100, 250)]
qsubclass.quantize_(model, qsubclass.gptq_int4(), calibration=batches, memory="700MiB")
print(peak() - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", code])) < 400


@pytest.mark.parametrize("rows", [63, 64, 100, 257, 700])
def test_products_over_any_number_of_tokens(rows):
    x, weight, bias = torch.randn(rows, 300), torch.randn(280, 300), torch.randn(280)
    close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-3)
    close(dense.linear(x[None], weight, bias), F.linear(x[None], weight, bias))
    close(dense.add_product_(torch.ones(300, 300), x.T, x), 1 + x.T @ x)


class Remembering(nn.Module):
    """Keeps its input in a buffer and in an attribute while its layer is waited for."""

    def __init__(self):
        super().__init__()
        self.layer, self.child = nn.Linear(8, 8), nn.Identity()
        self.register_buffer("kept", torch.zeros(8))

    def forward(self, x):
        view = self.kept[None]
        self.kept += x.mean(0)
        self.child.note = x
        return 0.1 * self.layer(x) + view + self.child.note * 0.5


@pytest.mark.parametrize("free_bytes", [None, 0])
def test_each_forward_has_its_own_state(free_bytes, monkeypatch):
    monkeypatch.setattr(state, "_ROOM_FOR_BUFFERS", 0)
    model = nn.Sequential(*(Remembering() for _ in range(3)))
    batches = [torch.randn(rows, 8) + rows for rows in (3, 4, 5)]
    with torch.no_grad():
        expected = {
            f"{i}.layer": gram(copy.deepcopy(model)[:i](x) for x in batches) for i in range(3)
        }
    assert_same_hessians(record(model, batches, free_bytes=free_bytes).hessians, expected)
    assert not any(block.kept.any() or hasattr(block.child, "note") for block in model)


def test_a_turn_costs_no_more_in_a_deeper_model(monkeypatch):
    def swaps(depth):
        count, usual = [], state.Sandbox._bring
        with monkeypatch.context() as patch:
            patch.setattr(state.Sandbox, "_bring", lambda *args: count.append(usual(*args)))
            record(nn.Sequential(*(Remembering() for _ in range(depth))), [torch.randn(4, 8)])
        return len(count)

    assert 0 < swaps(50) < 11 * swaps(5)
