"""The ops can be called directly, or from a saved program: they trust no argument."""

import pytest
import torch
from expecttest import assert_expected_inline

from qsubclass.affine import round_to_nearest
from qsubclass.kernels import cpu
from qsubclass.kernels.cpu.merged import Part, merged_arguments, merged_blocked_linear
from qsubclass.layouts.base import LAYOUTS
from qsubclass.layouts.cpu_blocked import CpuBlockedLayout

EVERY_LAYOUT = pytest.mark.parametrize("name", ["blocked", "plain", "tiled", "marlin", "int8"])


def valid_arguments(name, k=256):
    assert cpu.load()
    bits, group_size = (8, -1) if name == "int8" else (4, 64)
    weight = round_to_nearest(torch.randn(64, k), bits, group_size, symmetric=False)
    tensors = {"x": torch.randn(2, k), "bias": torch.randn(64), "input_grid": None}
    sizes = {"n": 64, "bits": bits, "group_size": group_size, "int8_inputs": False}
    return LAYOUTS[name]().pack(weight)._asdict() | tensors | sizes


def refusal(name, arguments):
    with pytest.raises(RuntimeError, match=f"^qsubclass::{name}_linear: ") as caught:
        LAYOUTS[name].op(**arguments)
    return str(caught.value)


@EVERY_LAYOUT
@pytest.mark.parametrize("argument", ["codes", "scales", "zeros", "bias"])
def test_a_wrong_tensor_is_named(name, argument):
    arguments = valid_arguments(name)
    good = arguments[argument]
    wrong = [good[:-1], good[..., :-1].contiguous(), good[None], good.flatten()[0], good.double()]
    if argument != "bias":
        wrong.append(torch.stack([good, good], -1)[..., 0])
    for tensor in wrong:
        assert f": {argument} " in refusal(name, arguments | {argument: tensor})


@EVERY_LAYOUT
def test_sizes_that_do_not_fit_the_weight_are_refused(name):
    arguments = valid_arguments(name)
    changes = {
        "x": [torch.randn(2, 512), torch.randn(2, 0), torch.tensor(1.0), torch.ones(2, 256).long()],
        "n": [-1, 0, 65, 2**62],
        "bits": [-4, 0, 2, 5, 2**32 + 4],
        "group_size": [-2, 0, 32, 2**62],
    }
    for argument, values in changes.items():
        for value in values:
            refusal(name, arguments | {argument: value})


def test_messages():
    blocked, int8 = valid_arguments("blocked"), valid_arguments("int8")
    messages = [
        refusal("blocked", blocked | {"x": torch.randn(2, 300)}),
        refusal("blocked", blocked | {"x": torch.randn(2, 256).double()}),
        refusal("blocked", blocked | {"group_size": 48}),
        refusal("blocked", blocked | {"input_grid": torch.ones(2), "int8_inputs": True}),
        refusal("plain", valid_arguments("plain") | {"int8_inputs": True}),
        refusal("int8", int8 | {"input_grid": torch.ones(1), "int8_inputs": True}),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
qsubclass::blocked_linear: codes has shape [4, 32, 16], but x of shape [2, 300] and this n, bits and group_size need [4, 40, 16]
qsubclass::blocked_linear: x must be Float, BFloat16 or Half, not Double
qsubclass::blocked_linear: takes 2, 3, 4, 5, 6 or 8 bits with group_size -1 or a multiple of 32, not bits=4 with group_size=48
qsubclass::blocked_linear: input_grid needs the int8 layout and int8_inputs
qsubclass::plain_linear: int8_inputs needs the blocked or the int8 layout
qsubclass::int8_linear: input_grid has shape [1], but x of shape [2, 256] and this n, bits and group_size need [2]""",
    )


def merged_call(count):
    arguments = valid_arguments("blocked")
    part = Part(*(arguments.get(field) for field in Part._fields))
    return merged_arguments(arguments["x"], [part] * count, 4, 64, True)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_the_merged_op_traces_as_it_runs(count):
    torch.library.opcheck(
        merged_blocked_linear, merged_call(count), test_utils=("test_schema", "test_faketensor")
    )


def test_the_merged_op_checks_every_weight():
    *start, codes, scales, zeros, bias, n, bits, group_size, int8_inputs = merged_call(3)[:-3]
    rest = zeros, bias, n, bits, group_size, int8_inputs
    with pytest.raises(RuntimeError, match="codes has shape"):
        merged_blocked_linear(*start, codes[1:], scales, *rest)
    with pytest.raises(RuntimeError, match="needs both codes2 and scales2"):
        merged_blocked_linear(*start, codes, None, *rest)
    for scheme in (torch.tensor([4, 64]), torch.tensor([4.0, 64, 1])):
        with pytest.raises(RuntimeError, match="a scheme must be 3 int64 values"):
            merged_blocked_linear(*start, codes, scales, *rest, scheme)
    with pytest.raises(RuntimeError, match="codes has shape"):
        merged_blocked_linear(*start, codes, scales, *rest, None, torch.tensor([8, 64, 1]))
    with pytest.raises(ValueError, match="takes 1 to 3 weights, not 4"):
        merged_call(4)


@pytest.mark.parametrize("shape", [(576, 576), (192, 576), (1536, 576), (320, 960), (960, 2560)])
def test_blocked_int4_needs_no_padding_on_real_shapes(shape):
    codes, scales, _ = CpuBlockedLayout().pack(round_to_nearest(torch.randn(shape), 4, 64))
    assert 8 * (codes.nbytes + scales.nbytes) == 4.25 * shape[0] * shape[1]
