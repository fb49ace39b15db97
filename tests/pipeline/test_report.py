import json
from collections import OrderedDict
from dataclasses import replace

import families
import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn

import qsubclass
from qsubclass import gptq_int4, int4_weight_only, quantize_
from qsubclass.formats.sizes import model_bytes


@pytest.fixture
def report():
    names = ["<b>$x^$", "plain", "head"]
    model = nn.Sequential(OrderedDict((name, nn.Linear(64, 64, bias=False)) for name in names))
    config = {"plain": int4_weight_only(), "*": gptq_int4()}
    return quantize_(model, config, calibration=[torch.randn(640, 64)])


def test_the_table_stays_short_however_deep_the_model():
    report = quantize_(families.llama(num_hidden_layers=12), int4_weight_only())
    layers = tuple(replace(layer, error=0.05, rounding_error=0.1) for layer in report)
    assert_expected_inline(
        str(replace(report, layers=layers, disk_bytes=1_200_000)),
        """\
Quantized 84 weights from 432.0 KiB to 60.0 KiB; 27.1 KiB (6%) left in float. Calibration: not needed.
The whole model takes 1.1 MiB (1.2 MB) on disk.
layers                           count  method    bits  layout       error  rounding      size
model.layers.*.self_attn.q_proj     12  rounding     4  CpuBlocked  0.0500    0.1000   6.8 KiB
model.layers.*.self_attn.k_proj     12  rounding     4  CpuBlocked  0.0500    0.1000   3.4 KiB
model.layers.*.self_attn.v_proj     12  rounding     4  CpuBlocked  0.0500    0.1000   3.4 KiB
model.layers.*.self_attn.o_proj     12  rounding     4  CpuBlocked  0.0500    0.1000   6.8 KiB
model.layers.*.mlp.gate_proj        12  rounding     4  CpuBlocked  0.0500    0.1000  13.5 KiB
model.layers.*.mlp.up_proj          12  rounding     4  CpuBlocked  0.0500    0.1000  13.5 KiB
model.layers.*.mlp.down_proj        12  rounding     4  CpuBlocked  0.0500    0.1000  12.8 KiB
Skipped (embedding): model.embed_tokens
Skipped (output head): lm_head""",
    )


def test_sizes(report):
    assert report["plain"].bytes == 64 * 64 // 2 + 64 * 2
    assert (report.bytes, report.float_bytes) == (2 * report["plain"].bytes, 64 * 64 * 4)
    assert report.float_share == pytest.approx(1 / 3)
    with pytest.raises(KeyError, match="output head"):
        report["head"]


def test_json_holds_every_field(report):
    saved = json.loads(report.to_json())
    assert saved["version"] == 1 and saved["skipped"] == {"head": "output head"}
    first = saved["layers"][0]
    assert (first["method"], first["tokens"]) == ("gptq", 640) and first["damping"] >= 0.01
    assert first["error"] == report.layers[0].error < first["rounding_error"]


def test_layer_names_stay_text_in_a_notebook(report):
    assert "<td>&lt;b&gt;$x^$</td>" in report._repr_html_()
    assert "<b>" not in report._repr_html_()


def test_the_plot_shows_both_errors(report, tmp_path):
    pytest.importorskip("matplotlib").use("Agg")
    figure = report.plot()
    rounding, ours = figure.axes[0].lines
    assert list(ours.get_ydata()) == [layer.error for layer in report]
    assert list(rounding.get_ydata()) == [layer.rounding_error for layer in report]
    figure.savefig(tmp_path / "errors.png")


def test_the_plot_says_how_to_install_matplotlib(report, monkeypatch):
    def missing(name):
        raise ModuleNotFoundError(name="matplotlib")

    monkeypatch.setattr("importlib.import_module", missing)
    with pytest.raises(ModuleNotFoundError, match="pip install"):
        report.plot()


@pytest.mark.parametrize("tied", [False, True])
def test_a_heavy_float_head_gets_a_line_that_fixes_it(tied):
    model = families.llama(tie_word_embeddings=tied)
    report = quantize_(model, int4_weight_only())
    head, norms = 96 * 32 * 4, 5 * 32 * 4
    assert report.float_heads == {"lm_head": head / (head + norms + report.bytes)}
    assert "The float head is 53% of" in str(report)
    fixed = eval(str(report).splitlines()[-1], vars(qsubclass) | {"model": model})
    assert [layer.name for layer in fixed] == ["lm_head"] and not fixed.float_heads


def test_mixed_widths_add_a_line_and_no_row():
    report = quantize_(families.llama(num_hidden_layers=12), int4_weight_only())
    layers = tuple(replace(one, bits=(2, 3, 4, 8)[i % 4]) for i, one in enumerate(report))
    mixed = replace(report, layers=layers)
    assert len(str(mixed).splitlines()) == len(str(report).splitlines()) + 1
    assert "Widths: 2 bits in 21 layers (25%), 3 bits" in str(mixed) and " 2-8 " in str(mixed)
    assert json.loads(mixed.to_json())["widths"] == {"2": 21, "3": 21, "4": 21, "8": 21}


def test_the_plot_shows_widths_and_costs(report, tmp_path):
    pytest.importorskip("matplotlib").use("Agg")
    layers = (replace(report.layers[0], bits=8, cost=0.75), replace(report.layers[1], cost=0.25))
    figure = replace(report, layers=layers).plot()
    _, widths, costs = figure.axes
    assert [bar.get_height() for bar in widths.patches] == [8, 4]
    assert list(costs.lines[0].get_ydata()) == [0.75, 0.25]
    figure.savefig(tmp_path / "costs.png")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("symmetric", [True, False])
def test_the_size_on_disk_is_the_files(tmp_path, dtype, symmetric):
    llama = families.llama(hidden_size=128, intermediate_size=256, tie_word_embeddings=True)
    plain = nn.Sequential(nn.Linear(500, 300), nn.BatchNorm1d(300))
    for model in (llama, plain):
        quantize_(model.to(dtype), int4_weight_only(symmetric=symmetric))
    qsubclass.save_pretrained(llama, tmp_path)
    qsubclass.save(plain, tmp_path / "plain.safetensors")
    for model, name in ((llama, "model"), (plain, "plain")):
        size = (tmp_path / f"{name}.safetensors").stat().st_size
        assert model_bytes(model) == pytest.approx(size, rel=0.01)
