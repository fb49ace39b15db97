"""Small checkpoints, and ways to edit them."""

import json
import warnings

import torch
from families import batch_for, llama
from reference import random_weight
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import qsubclass
from qsubclass import AffineQuantizedTensor
from qsubclass.checkpoints import open_sink, open_source
from qsubclass.formats import FORMATS
from qsubclass.jobs.forecast import planned_state
from qsubclass.pipeline.allocate import preview
from qsubclass.pipeline.plan import make_plan

FOLDER_FORMATS = [name for name, format in FORMATS.items() if format.container == "folder"]
Q_PROJ = "model.layers.0.self_attn.q_proj"
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_key_value_heads": 4}
"""The smallest Llama that Marlin's format holds."""


def random_llama(*scheme, sizes=None, **how):
    """One block whose linear layers hold random codes: `random_weight`'s arguments apply."""
    model = llama(**{"num_hidden_layers": 1, **(sizes or {})})
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            weight, _ = random_weight(*module.weight.shape, *scheme, **how)
            module.weight = torch.nn.Parameter(weight, requires_grad=False)
    return model


def save_quietly(model, folder, format="compressed-tensors", **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "qsubclass can read this")
        qsubclass.save_pretrained(model, folder, format, **options)
    return folder


def assert_same_weights(actual, expected):
    actual, expected = actual.state_dict(), expected.state_dict()
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert type(actual[name]) is type(tensor), name
        assert actual[name].dtype == tensor.dtype, name
        assert torch.equal(actual[name], tensor), name
        if isinstance(tensor, AffineQuantizedTensor):
            assert actual[name].spec.transposed == tensor.spec.transposed, name
            assert actual[name].spec.scheme.activations == tensor.spec.scheme.activations, name


@torch.no_grad()
def assert_same_model(actual, expected):
    assert type(actual) is type(expected)
    assert_same_weights(actual, expected)
    batch = batch_for(expected, 5, 3)
    torch.testing.assert_close(actual(**batch)[0], expected(**batch)[0], rtol=1e-5, atol=1e-5)


def edit_tensors(folder, edit):
    """Call `edit` on the dict of a checkpoint's tensors, and write the result back."""
    file = folder / "model.safetensors" if folder.is_dir() else folder
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    edit(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file, metadata)


def edit_json(file, edit):
    values = json.loads(file.read_text())
    edit(values)
    file.write_text(json.dumps(values))


def edit_settings(folder, edit):
    """Edit the quantization config, leaving config.json as its only copy."""
    (folder / "quantize_config.json").unlink(missing_ok=True)
    edit_json(folder / "config.json", lambda config: edit(config["quantization_config"]))


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def edit_header(file, edit):
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    edit(header)
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


def contents(folder):
    return {file.name: file.read_bytes() if file.is_file() else None for file in folder.iterdir()}


def inspect(path):
    return open_source(path).summary()


def is_quantized(path):
    return open_source(path).format is not None


def load_tokenizer(path):
    return open_source(path).tokenizer()


def check_format(format, config, model):
    """Raise or warn as a job does before it starts."""
    tensors = planned_state(model, preview(model, make_plan(model, config, None)), model.dtype)
    open_sink(format, model, None, tensors).warn()


def assert_servable(folder, allowed_bits):
    """A Llama's file against what vLLM's loader needs, by shapes alone. Returns the widths used."""
    tensors, grids = load_file(folder / "model.safetensors"), {}
    assert "model.embed_tokens.weight" in tensors
    for key, codes in tensors.items():
        name, _, part = key.rpartition(".")
        if part == "weight_packed":
            (n, k), scales = tensors[f"{name}.weight_shape"].tolist(), f"{name}.weight_scale"
            assert f"{name}.weight_zero_point" not in tensors
            assert f"{name}.weight_g_idx" not in tensors
        elif part == "qweight":
            g_idx, scales = tensors.get(f"{name}.g_idx"), f"{name}.scales"
            n, k = tensors[scales].shape[1], len(codes if g_idx is None else g_idx)
            assert g_idx is None or torch.equal(g_idx, g_idx.sort().values)
        else:
            continue
        grids[name] = bits, size = 32 * codes.numel() / (n * k), n * k / tensors[scales].numel()
        assert bits in allowed_bits and size in (32, 64, 128, k), name
    assert Q_PROJ in grids
    for name, grid in grids.items():
        for joined in (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")):
            block, _, layer = name.rpartition(".")
            assert layer not in joined or {grids[f"{block}.{one}"] for one in joined} == {grid}
    return {bits for bits, _ in grids.values()}
