"""A bad checkpoint gets an error that names the file, the tensor and the cause."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from checkpoints import (
    FOLDER_FORMATS,
    Q_PROJ,
    WIDE,
    assert_same_weights,
    contents,
    edit_header,
    edit_json,
    edit_settings,
    edit_tensors,
    inspect,
    random_llama,
    save_quietly,
)
from families import llama, mixtral
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from qsubclass import CheckpointError, from_pretrained, int4_weight_only, int8_static, quantize_
from qsubclass.storage import writing

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    torch.manual_seed(0)
    root, wide, static = tmp_path_factory.mktemp("whole"), random_llama(4, 128, sizes=WIDE), llama()
    for format in FOLDER_FORMATS:
        save_quietly(wide, root / format, format)
    save_quietly(wide, root / "sharded", max_shard_size=200_000)
    save_quietly(random_llama(4, 16, False, True), root / "act-order")
    quantize_(static, int8_static(symmetric=False), calibration=[torch.arange(9)[None]])
    save_quietly(static, root / "static")
    return root


@pytest.fixture
def copy_of(originals, tmp_path):
    return lambda name: Path(shutil.copytree(originals / name, tmp_path / name))


def assert_refused(folder, message):
    with pytest.raises(CheckpointError, match=message) as caught:
        from_pretrained(folder)
    assert str(folder) in str(caught.value)


@given(st.sampled_from([*FOLDER_FORMATS, "act-order", "static"]), st.data())
def test_any_tensor_missing_or_misshapen(originals, name, data):
    key = data.draw(st.sampled_from(sorted(load_file(originals / name / WEIGHTS))))
    # A missing g_idx is allowed, so it is misshapen instead.
    remove = data.draw(st.booleans()) and not key.endswith(".g_idx")

    def damage(tensors):
        tensor = tensors.pop(key)
        if not remove:
            tensors[key] = torch.cat([tensor, tensor])

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(originals / name, Path(scratch, name)))
        edit_tensors(folder, damage)
        assert_refused(folder, f"{WEIGHTS}: .*{key.rpartition('.')[0]}")


@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_a_file_cut_anywhere(originals, share, in_header):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(originals / "act-order", Path(scratch, "cut")))
        size = 1000 if in_header else (folder / WEIGHTS).stat().st_size
        os.truncate(folder / WEIGHTS, int(share * size))
        assert_refused(folder, f"{WEIGHTS}.*truncated")


@given(st.integers(0, 3000), st.sampled_from(b'019-"[]{},:x\xff'))
def test_a_changed_header_byte_is_harmless_or_reported(originals, position, byte):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(originals / "act-order", Path(scratch, "changed")))
        data = bytearray((folder / WEIGHTS).read_bytes())
        data[position] = byte
        (folder / WEIGHTS).write_bytes(data)
        try:
            loaded = from_pretrained(folder)
        except CheckpointError as error:
            assert WEIGHTS in str(error)
        else:
            assert_same_weights(loaded, from_pretrained(originals / "act-order"))


@pytest.mark.parametrize(
    ("name", "part", "value", "cause"),
    [
        ("gptq", "g_idx", 2, "is out of range"),
        ("gptq", "g_idx", -1, "is out of range"),
        ("gptq", "g_idx", 1, "is out of range or uneven"),
        ("gptq", "scales", float("nan"), "is not finite"),
        ("gptq", "qzeros", -1, "has 7 ambiguous zero points"),
        ("awq", "scales", float("inf"), "is not finite"),
        ("marlin", "s", float("nan"), "is not finite"),
        ("act-order", "weight_g_idx", 99, "is out of range"),
        ("act-order", "weight_shape", -5, "must be positive"),
        ("static", "input_scale", 0, "must be positive"),
    ],
)
def test_bad_values(copy_of, name, part, value, cause):
    folder = copy_of(name)
    edit_tensors(folder, lambda tensors: tensors[f"{Q_PROJ}.{part}"].view(-1)[0].fill_(value))
    assert_refused(folder, f"{WEIGHTS}: tensor '{Q_PROJ}.{part}' {cause}")


def test_ambiguous_zero_points_can_be_let_through(copy_of):
    folder = copy_of("gptq")
    edit_tensors(folder, lambda tensors: tensors[f"{Q_PROJ}.qzeros"][0, 0].fill_(-1))
    with pytest.warns(UserWarning, match=f"{Q_PROJ}.qzeros.*ambiguous"):
        model = from_pretrained(folder, allow_ambiguous_zeros=True)
    assert model.get_submodule(Q_PROJ).weight.unpack().zeros[:9, 0].tolist() == [0] * 8 + [8]


FLOAT8 = {"g": {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float"}}}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptq", {"bits": 8}, r"qweight' has shape \[32, 256\], but .* bits=8 .* \[64, 256\]"),
        ("gptq", {"group_size": 64}, r"scales' has shape \[2, 256\], but .*group_size=64"),
        ("gptq", {"group_size": 0}, "group_size must be"),
        ("gptq", {"bits": 5}, "bits=5 is not supported"),
        ("gptq", {"bits": None}, "bits is missing"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "qzeros' is off by one"),
        ("gptq_v2", {"checkpoint_format": "gptq"}, "qzeros' is off by one"),
        ("gptq", {"checkpoint_format": "bitblas"}, "'bitblas' is not supported"),
        ("gptq", {"checkpoint_format": "marlin"}, r"\.B' is missing"),
        ("marlin", {"checkpoint_format": "gptq"}, r"no tensor is named \*\.qweight"),
        ("gptq", {"pack_dtype": "int16"}, "'int16' is not supported"),
        ("gptq", {"dynamic": {"(": {}}}, "not a valid regular expression"),
        ("gptq", {"quant_method": "awq"}, "'gptq' is not supported"),
        ("gptq", {"quant_method": "hqq"}, "'hqq' is not supported"),
        ("awq", {"version": "gemv"}, "'gemv' is not supported"),
        ("awq", {"backend": "llm-awq"}, "'llm-awq' is not supported"),
        ("static", {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme is set"),
        ("static", {"transform_config": {"config_groups": {}}}, "transform_config is set"),
        (
            "static",
            {"config_groups": FLOAT8, "format": "int-quantized"},
            "format='int-quantized' is not supported",
        ),
        ("static", {"ignore": ["re:.*q_proj"]}, "q_proj.weight_scale' .* the config ignores"),
    ],
)
def test_a_config_that_is_unsupported_or_contradicts_the_tensors(copy_of, name, changes, message):
    folder = copy_of(name)
    edit_settings(folder, lambda settings: settings.update(changes))
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 512}, r"down_proj.qweight' .* config.json describes needs"),
        ({"vocab_size": 10**12}, r"weight' .* needs \[1000000000000, 256\]"),
        ({"num_hidden_layers": 10**9}, "more than its tensors could fill"),
        ({"num_hidden_layers": 2}, r"'model\.layers\.1\..* are missing"),
        ({"num_hidden_layers": 0}, r"no place for the quantized 'model\.layers\.0\."),
        ({"hidden_size": "wide"}, "not a valid config"),
        ({"architectures": ["Nonesuch"]}, "model_class="),
        ({"quantization_config": {"bits": 8}}, r"quantize_config.json: bits=4, but .* says 8"),
    ],
)
def test_a_model_config_that_contradicts_the_tensors(copy_of, changes, message):
    folder = copy_of("gptq")
    edit_json(folder / "config.json", lambda config: config.update(changes))
    assert_refused(folder, message)


def test_act_order_without_g_idx(copy_of):
    folder = copy_of("gptq")
    edit_settings(folder, lambda settings: settings.update(desc_act=True))
    edit_tensors(folder, lambda tensors: tensors.pop(f"{Q_PROJ}.g_idx"))
    assert_refused(folder, "g_idx' is missing, and desc_act=true")


def test_a_tensor_of_an_unknown_variant(copy_of):
    folder = copy_of("static")
    edit_tensors(folder, lambda t: t.update({f"{Q_PROJ}.weight_global_scale": torch.ones(1)}))
    assert_refused(folder, "weight_global_scale' belongs to a variant")


@pytest.mark.parametrize("lost", ["experts.1.w3.", "experts.3.", ".w3."])
def test_missing_experts(tmp_path, lost):
    model = mixtral()
    quantize_(model, int4_weight_only(32))
    save_quietly(model, tmp_path)
    edit_tensors(tmp_path, lambda t: [t.pop(key) for key in list(t) if lost in key])
    assert_refused(tmp_path, "experts.*missing")


def test_a_float_that_overflows_the_dtype(copy_of):
    folder = copy_of("gptq")
    edit_tensors(folder, lambda tensors: tensors["model.norm.weight"].fill_(1e5))
    with pytest.raises(CheckpointError, match=r"'model\.norm\.weight' overflows float16"):
        from_pretrained(folder, torch.float16)


def test_a_missing_shard_or_index(copy_of):
    folder = copy_of("sharded")
    shard = max(folder.glob("model-*"))
    shard.unlink()
    assert_refused(folder, f"{shard.name}, which is missing")
    (folder / INDEX).unlink()
    assert_refused(folder, f"{INDEX}, is missing")


@pytest.mark.parametrize("shard", ["../a.safetensors", "..\\a.safetensors", "C:a.safetensors", "/"])
def test_an_index_cannot_point_outside_its_folder(copy_of, shard):
    folder = copy_of("sharded")
    outside = shutil.copy(min(folder.glob("model-*")), folder.parent / "a.safetensors")
    shard = str(outside) if shard == "/" else shard
    edit_json(folder / INDEX, lambda index: index["weight_map"].update({"lm_head.weight": shard}))
    assert_refused(folder, "'lm_head.weight' in .* outside its folder")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"shape": [10**9, 10**9]}, "damaged.*(overflow|invalid shape)"),
        ({"shape": [2**40], "data_offsets": [0, 2**42]}, "damaged.*offset"),
        ({"shape": [-1]}, "damaged.*invalid JSON"),
        ({"dtype": "F4", "shape": [96, 2048]}, "'lm_head.weight' has the unsupported dtype F4"),
    ],
)
def test_absurd_declarations(copy_of, fields, cause):
    folder = copy_of("gptq")
    edit_header(folder / WEIGHTS, lambda header: header["lm_head.weight"].update(fields))
    assert_refused(folder, cause)


def test_no_pickle_and_no_remote_code(copy_of):
    folder = copy_of("gptq")
    (folder / "custom.py").write_text("raise SystemExit('remote code ran')")
    remote = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    edit_json(folder / "config.json", lambda config: config.update(remote))
    assert_refused(folder, "pass trust_remote_code=True")
    torch.save({}, folder / WEIGHTS)
    assert_refused(folder, "is a pickle archive")
    (folder / WEIGHTS).rename(folder / "pytorch_model.bin")
    assert_refused(folder, "pytorch_model.bin is a pickle")


def test_what_is_not_a_checkpoint(tmp_path):
    assert_refused(tmp_path, "config.json is missing")
    (tmp_path / "config.json").write_text('{"bits": ')
    assert_refused(tmp_path, "config.json is not valid JSON")
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        from_pretrained(str(tmp_path / "absent"))
    with pytest.raises(NotADirectoryError, match="name the model's folder"):
        from_pretrained(tmp_path / "config.json")


def test_saving_replaces_the_checkpoint_and_nothing_else(copy_of, originals):
    folder, others = copy_of("sharded"), {"tokenizer.json": b"{}", "model-card.safetensors": b"x"}
    for name, data in others.items():
        (folder / name).write_bytes(data)
    save_quietly(from_pretrained(folder), folder, "gptq")
    assert contents(folder) == contents(originals / "gptq") | others
    assert (folder / WEIGHTS).stat().st_mode == (folder / "tokenizer.json").stat().st_mode
    save_quietly(from_pretrained(folder), folder, "awq")
    assert contents(folder) == contents(originals / "awq") | others


def interrupt(monkeypatch, owner, function, call, before=lambda: None):
    """Make that call of a function, counting from 0, raise KeyboardInterrupt."""
    real, calls = getattr(owner, function), iter(range(10**6))

    def failing(*args):
        if next(calls) == call:
            before()
            raise KeyboardInterrupt
        return real(*args)

    monkeypatch.setattr(owner, function, failing)


@pytest.mark.parametrize(
    "step", [(writing, "save_file", 0), (os, "rename", 1), *((os, "replace", i) for i in range(4))]
)
def test_an_interrupted_save_leaves_the_earlier_checkpoint(copy_of, monkeypatch, step):
    folder = copy_of("sharded")
    before = contents(folder)
    interrupt(monkeypatch, *step)
    with pytest.raises(KeyboardInterrupt):
        save_quietly(random_llama(), folder, "gptq")
    assert contents(folder) == before


def test_a_killed_save_leaves_it_too(copy_of, originals, tmp_path, monkeypatch):
    folder, killed, model = copy_of("sharded"), tmp_path / "killed", random_llama()
    interrupt(monkeypatch, os, "replace", 2, before=lambda: shutil.copytree(folder, killed))
    with pytest.raises(KeyboardInterrupt):
        save_quietly(model, folder, "gptq")
    with pytest.warns(UserWarning, match="was cut short"):
        assert inspect(killed) == inspect(originals / "sharded")
    assert_same_weights(from_pretrained(save_quietly(model, killed, "gptq")), model)
