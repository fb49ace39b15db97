"""The names, arguments and flags that the docs show. A line may gain an optional part, and never lose one."""

import argparse
import dataclasses
import importlib
import inspect

import samples
from expecttest import assert_expected_inline

import qsubclass
from qsubclass.cli.arguments import make_parser

PATHS = (
    "affine.Affine",
    "integrations.transformers.QSubclassConfig",
    "kernels.cpu.loaded_path",
    "layouts.Layout",
    "layouts.Packed",
    "layouts.Scheme",
    "layouts.register_layout",
    "tensor.pickling.rebuild",
)
MEMBERS = {
    "AffineQuantizedTensor": "from_float from_codes unpack dequantize to_layout",
    "Int4WeightOnlyGPTQQuantizer": "quantize",
    "Job": "forecast run",
    "MultiTensor": "add_tensors",
    "Report": "to_json to_text plot",
    "layouts.Layout": "refusal pack unpack",
}


def find(path):
    module, _, name = f"qsubclass.{path}".rpartition(".")
    return getattr(importlib.import_module(module), name)


def arguments(function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return signature.replace(parameters=bare, return_annotation=signature.empty)


def test_signatures():
    lines = []
    for path in (*qsubclass.__all__, *PATHS):
        value = find(path)
        made_elsewhere = path.endswith(("Error", "Warning", "QuantizedTensor", "Report"))
        lines.append(path if made_elsewhere else f"{path}{arguments(value)}")
        lines += [f"  .{m}{arguments(getattr(value, m))}" for m in MEMBERS.get(path, "").split()]
    options = ("signed_scales", "weigh_tokens", "damping", "block_size")
    defaults = {name: getattr(qsubclass.gptq_int4(), name) for name in options}
    assert qsubclass.gptq_int4(**defaults) == qsubclass.gptq_int4()
    lines.append(f"GPTQ's options: {defaults}")
    report = qsubclass.quantize_(samples.mlp(), qsubclass.int4_weight_only())
    lines.append("A layer's report: " + " ".join(dataclasses.asdict(report.layers[0])))
    assert_expected_inline(
        "\n".join(lines),
        """\
AffineQuantizedTensor
  .from_float(weight, config)
  .from_codes(codes, scales, zeros=None, g_idx=None, *, bits, group_size, dtype, layout=None)
  .unpack(self)
  .dequantize(self, dtype=None)
  .to_layout(self, layout)
CheckpointError
CpuBlockedLayout()
FallbackWarning
FragmentLayout()
Int4WeightOnlyGPTQQuantizer(blocksize=128, percdamp=0.01, group_size=64, inner_k_tiles=8, padding_allowed=True, device=None)
  .quantize(self, model, *args, **kwargs)
Int8PerChannelLayout()
Job(model, out, config, *, format=None, calibration=None, samples=32, length=512, field=None, encoding=None, device=None, memory=None, work_dir=None, plot=None, overwrite=False)
  .forecast(self)
  .run(self)
MarlinLayout()
MultiTensor(tensors)
  .add_tensors(self, *tensors)
PlainLayout()
Report
  .to_json(self)
  .to_text(self, head_fix=None)
  .plot(self, axes=None)
TensorCoreTiledLayout(inner_k_tiles=8)
compile_(model, *, cache_dtype=None, **options)
decompositions()
dequantize_(model)
drop_tied_copies_(program)
for_executorch(program)
from_pretrained(path_or_name, dtype=None, *, device=None, layout=None, model_class=None, trust_remote_code=False, allow_ambiguous_zeros=False, activations=None, gguf_file=None, **options)
gptq(type, *, activations=None, rotate=False, fast=False, **options)
gptq_auto(bits=None, *, size=None, target=None, types=None, rotate=None, activations=None, fast=False, **options)
gptq_int4(group_size=64, *, symmetric=True, layout=None, activations=None, rotate=False, fast=False, **options)
gptq_intx(bits, group_size=64, *, symmetric=True, layout=None, activations=None, rotate=False, fast=False, **options)
int4_weight_only(group_size=64, *, symmetric=True, layout=None, activations=None, signed_scales=True)
int8_dynamic(*, per_tensor=False, layout=None)
int8_static(*, symmetric=True, per_tensor=False, layout=None)
int8_weight_only(group_size=-1, *, symmetric=True, per_tensor=False, layout=None)
intx_weight_only(bits, group_size=64, *, symmetric=True, layout=None, activations=None, signed_scales=True)
join_projections(weights)
kernel_library(instructions=None)
load_(model, file, *, device=None, layout=None)
merge_adapters_(model, *, bits=8)
quantize_(model, config, filter_fn=None, device=None, *, calibration=None, tokenizer=None, memory=None, work_dir=None, process_group=None)
quantize_pretrained(path_or_name, config, filter_fn=None, device=None, *, calibration=None, tokenizer=None, memory=None, work_dir=None, process_group=None, dtype=None, model_class=None, trust_remote_code=False, **options)
rounding(type, *, activations=None, rotate=False, **options)
save(model, file)
save_pretrained(model, path, format=None, *, max_shard_size=5000000000, tokenizer=None)
split_projections(weight, sizes)
text_batches(source, tokenizer, *, samples=64, length=512, field=None, encoding=None)
affine.Affine(codes, scales, zeros, g_idx, bits, group_size, symmetric, type=None, offsets=None, outer=None, rotation=None)
integrations.transformers.QSubclassConfig(config=None, filter_fn=None, *, calibration=None, quant_method='qsubclass')
kernels.cpu.loaded_path()
layouts.Layout()
  .refusal(self, scheme)
  .pack(self, affine)
  .unpack(self, packed, n, k, scheme)
layouts.Packed(codes, scales, zeros)
layouts.Scheme(bits, group_size, symmetric=True, activations=None, type=None, rotation=None)
layouts.register_layout(name)
tensor.pickling.rebuild(version, state)
GPTQ's options: {'signed_scales': True, 'weigh_tokens': False, 'damping': 0.01, 'block_size': 128}
A layer's report: name method bits group_size type rotation activations layout shape error rounding_error bytes float_bytes damping tokens expert_tokens cost""",
    )


def test_flags():
    (commands,) = (a for a in make_parser()._actions if isinstance(a, argparse._SubParsersAction))
    lines = []
    for name, parser in commands.choices.items():
        lines.append(name)
        for action in parser._actions[1:]:
            words = action.option_strings or [action.metavar]
            words = words + [f"= {action.default}"] * (action.default not in (None, False))
            words += [f"of {list(action.choices or ())}"] * bool(action.choices)
            lines.append("  " + " ".join(words + ["(required)"] * action.required))
    assert_expected_inline(
        "\n".join(lines),
        """\
quantize
  MODEL (required)
  --json
  --debug
  OUT (required)
  --format of ['compressed-tensors', 'gptq', 'gptq_v2', 'awq', 'marlin', 'gguf', 'qsubclass']
  --overwrite
  --calibration
  --bits of [2, 3, 4, 5, 6, 8]
  --type of ['bell2', 'bell3', 'bell4', 'bell5', 'bell6', 'bell8', 'iq4_nl', 'iq4_xs', 'q2_k', 'q3_k', 'q4_k', 'q5_k', 'q6_k', 'q4_1', 'q5_1', 'nvfp4', 'mxfp4', 'nf4', 'fp8', 'fp8_block']
  --rotate
  --group-size
  --asymmetric
  --fast
  --size
  --mean-bits
  --target
  --round
  --w8a8
  --int8-activations
  --head-bits of [2, 3, 4, 5, 6, 8]
  --dry-run
  --skip
  --plot
  --memory
  --work-dir
  --samples = 32
  --length = 512
  --field
  --encoding
  --device
eval
  MODEL (required)
  --json
  --debug
  --text (required)
  --reference
  --samples = 16
  --length = 512
  --field
  --encoding
  --device
generate
  MODEL (required)
  --json
  --debug
  PROMPT (required)
  --raw
  --max-new-tokens = 128
  --system
  --temperature
  --top-p
  --top-k
  --seed
  --draft
  --no-compile
  --cache-dtype of ['float32', 'float16', 'bfloat16', 'int8']
  --device
chat
  MODEL (required)
  --json
  --debug
  --max-new-tokens = 1024
  --system
  --temperature
  --top-p
  --top-k
  --seed
  --draft
  --no-compile
  --cache-dtype of ['float32', 'float16', 'bfloat16', 'int8']
  --device
serve
  MODEL (required)
  --json
  --debug
  --host = 127.0.0.1
  --port = 8000
  --max-new-tokens = 1024
  --system
  --temperature
  --top-p
  --top-k
  --seed
  --draft
  --no-compile
  --cache-dtype of ['float32', 'float16', 'bfloat16', 'int8']
  --device
convert
  MODEL (required)
  --json
  --debug
  OUT (required)
  --format of ['compressed-tensors', 'gptq', 'gptq_v2', 'awq', 'marlin', 'gguf', 'qsubclass']
  --overwrite
  --allow-ambiguous-zeros
inspect
  MODEL (required)
  --json
  --debug""",
    )
