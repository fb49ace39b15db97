"""Each format against tensors that its own project packed."""

import json

import pytest
import torch
import torch.nn.functional as F
from reference import assert_near
from safetensors import safe_open
from safetensors.torch import load_file

from qsubclass import CheckpointError, join_projections, split_projections
from qsubclass.checkpoints.folder_layers import describe_all
from qsubclass.formats import format_of
from qsubclass.formats.base import Layer, Stored
from qsubclass.formats.packing import Placement, build, matrix_of
from qsubclass.formats.settings import Settings
from qsubclass.storage.reading import TensorFiles

REWRITABLE = """awq_gemm_g64 ct_int8_channel_dynamic ct_int8_channel_static_asym_input
ct_int8_tensor_static_qkv ct_pack_4bit_asym_g32 ct_pack_4bit_sym_actorder_g64 ct_pack_4bit_sym_g128
ct_pack_8bit_sym_channel gptq_v1_2bit_asym_g32 gptq_v1_3bit_asym_g64 gptq_v1_4bit_asym_g32
gptq_v1_4bit_sym_channel gptq_v1_4bit_sym_g128 gptq_v1_8bit_asym_g64 gptq_v2_4bit_asym_actorder_g64
gptq_v2_4bit_asym_ragged_g128 marlin_channel marlin_g128""".split()  # noqa: SIM905
ZERO_IS_0 = ["gptq_v1_3bit_zero0_wrap", "gptq_v1_4bit_zero0_borrow"]
LOSSY = "gptq_v1_4bit_zero0_lossy"


class Vector:
    def __init__(self, shared, name):
        file = shared / "golden" / f"{name}.safetensors"
        with safe_open(file, "pt") as opened:
            self.config = json.loads(opened.metadata()["quantization_config"])
        self.files, self.tensors = TensorFiles(file), load_file(file)
        self.reader = format_of(Settings(self.config, name))
        self.headers = describe_all(self.reader, self.files)

    def tensor(self, module, part):
        return self.tensors.get(Stored(self.files, module).key(part))

    def weight(self, module):
        matrix = self.reader.decode(Stored(self.files, module), self.headers[module])
        return build([matrix], False, False, Placement(torch.float32, torch.device("cpu")))


def test_no_vector_is_left_out(shared):
    found = {file.stem for file in (shared / "golden").glob("*.safetensors")}
    checkpoints = {name for name in found if not name.startswith("vllm_")}
    assert checkpoints == {*REWRITABLE, *ZERO_IS_0, LOSSY}


@pytest.mark.parametrize("name", REWRITABLE + ZERO_IS_0)
def test_decodes_exactly(shared, name):
    vector = Vector(shared, name)
    for module in vector.headers:
        weight = vector.weight(module)
        affine = weight.unpack()
        offset = 2 ** (affine.bits - 1) if name.startswith("ct_") else 0
        columns = torch.arange(weight.shape[1])
        g_idx = columns // (affine.group_size if affine.group_size > 0 else len(columns))
        decoded = {
            "ref_codes": affine.codes.int() - offset,
            "ref_zeros": affine.zeros.int() - offset,
            "ref_scales": affine.scales,
            "ref_g_idx": g_idx if affine.g_idx is None else affine.g_idx,
        }
        for part, values in decoded.items():
            assert torch.equal(values.double(), vector.tensor(module, part).double()), part
        bias = vector.tensor(module, "bias")
        y = F.linear(vector.tensors["ref_x"], weight, None if bias is None else bias.float())
        assert_near(y, vector.tensor(module, "ref_y_a8" if "int8" in name else "ref_y"))


@pytest.mark.parametrize("name", REWRITABLE)
def test_writers_reproduce_the_bytes_and_the_config(shared, name):
    vector = Vector(shared, name)
    writer = type(vector.reader)
    dtype = torch.bfloat16 if name == "ct_pack_4bit_sym_g128" else torch.float16
    encoded = {
        Layer(module, module, header): writer.encode(matrix_of(vector.weight(module)), dtype)
        for module, header in vector.headers.items()
    }
    config = writer.config(encoded, [])
    for layer, tensors in encoded.items():
        theirs = {part: vector.tensor(layer.name, part) for part in writer.parts}
        theirs = {part: tensor for part, tensor in theirs.items() if tensor is not None}
        torch.testing.assert_close(tensors, theirs, rtol=0, atol=0)
    assert_agrees(config, vector.config)


def assert_agrees(ours, theirs):
    for key in ours.keys() & theirs.keys():
        if isinstance(ours[key], dict):
            assert_agrees(ours[key], theirs[key])
        else:
            assert ours[key] == theirs[key], key


@pytest.mark.parametrize("name", ZERO_IS_0)
def test_a_zero_point_of_0_is_not_written_to_v1(shared, name):
    vector = Vector(shared, name)
    with pytest.raises(ValueError, match=r"zero point of 0.*gptq_v2"):
        vector.reader.encode(matrix_of(vector.weight("")), torch.float16)


def test_lost_zero_points_are_flagged(shared):
    vector = Vector(shared, LOSSY)
    with pytest.raises(CheckpointError, match=rf"{LOSSY}.*'qzeros' has \d+ ambiguous zero points"):
        vector.weight("")
    vector.reader.guess_zeros = True
    with pytest.warns(UserWarning, match="ambiguous zero points"):
        zeros = vector.weight("").unpack().zeros
    assert ((zeros == vector.tensors["ref_zeros"]) | (zeros == 0)).all()


def test_per_tensor_shards_join_and_split(shared):
    vector, names = Vector(shared, "ct_int8_tensor_static_qkv"), ["q_proj", "k_proj", "v_proj"]
    joined = join_projections([vector.weight(name) for name in names])
    codes, scales, inputs = (
        torch.cat([vector.tensor(name, part) for name in names]).float()
        for part in ("ref_codes", "ref_scales", "input_scale")
    )
    x = (vector.tensors["ref_x"] / inputs.max()).round().clamp(-128, 127) * inputs.max()
    assert_near(F.linear(vector.tensors["ref_x"], joined), x @ (codes * scales).T)
    for name, shard in zip(names, split_projections(joined, [64, 16, 16]), strict=True):
        assert torch.equal(shard, vector.weight(name))
