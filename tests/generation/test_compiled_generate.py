"""`compile_` and `generate`, against the same model's uncompiled `generate`.

Each kind of block takes seconds to compile, so most tests share one Llama's.
"""

import copy
import io
import os
import subprocess
import sys
import warnings

import families
import pytest
import torch
import transformers as hf
from families import DECODER, padded, sentences

import qsubclass
from qsubclass import FallbackWarning, compile_, gptq_intx, int4_weight_only, quantize_
from qsubclass.generation import ahead, packages
from qsubclass.generation.warpers import Chooser, PartialTopP

pytestmark = [
    pytest.mark.compiles,
    pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated"),
]
LIVELY = {"initializer_range": 0.2}  # so that the next token depends on the context


@pytest.fixture(scope="module", autouse=True)
def package_folder(tmp_path_factory):
    """Empty, so that the first test compiles. The CPU kernels are loaded from the usual one."""
    assert qsubclass.kernels.cpu.load()
    folder = tmp_path_factory.mktemp("packages")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("qsubclass.storage.cache.cache_folder", lambda: folder)
        patch.setattr(packages, "_loaded", {})
        patch.setitem(ahead._SETTINGS, "aot_inductor.precompile_headers", True)  # for many builds
        yield folder


def quantized(model, config=None):
    quantize_(model, config or int4_weight_only(32))
    compile_(model)
    return model


def llama(config=None, **changes):
    return quantized(families.llama(**LIVELY, **changes), config)


def generate(model, inputs, compiled, new=8, **options):
    options = {"max_new_tokens": new, "min_new_tokens": new, "do_sample": False} | options
    options |= {"return_dict_in_generate": True, "output_logits": True}
    torch.manual_seed(1)
    if not compiled:
        return type(model).generate(model, **inputs, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        return model.generate(**inputs, **options)


def assert_as_uncompiled(model, inputs=None, atol=2e-4, **options):
    inputs = inputs or padded(sentences(6))
    ours, theirs = (generate(model, inputs, compiled, **options) for compiled in (True, False))
    torch.testing.assert_close(ours.logits, theirs.logits, atol=atol, rtol=1e-4)
    assert torch.equal(ours.sequences, theirs.sequences)
    return ours


def cache_of(output):
    return next(value for value in output.values() if isinstance(value, hf.Cache))


def qwen3():
    return hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER, **LIVELY, head_dim=16)).eval()


def lfm2():
    return hf.Lfm2ForCausalLM(hf.Lfm2Config(**DECODER, **LIVELY, full_attn_idxs=[1])).eval()


def qwen3_5():
    sizes = {f"linear_{side}_head_dim": 8 for side in ("key", "value")} | {"head_dim": 16}
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    kinds = ["linear_attention", "full_attention"]
    config = hf.Qwen3_5TextConfig(**DECODER, **LIVELY, **sizes, **heads, layer_types=kinds)
    return hf.Qwen3_5ForCausalLM(config).eval()


def gemma():
    kinds = ["sliding_attention", "full_attention"]
    config = hf.Gemma3TextConfig(
        **DECODER, **LIVELY, head_dim=16, sliding_window=5, layer_types=kinds
    )
    return hf.Gemma3ForCausalLM(config).eval()


@pytest.mark.parametrize(
    "family", [families.llama, qwen3, gemma, families.gpt2, families.qwen3_moe]
)
@pytest.mark.slow
def test_architectures(family):
    model = quantized(family())
    for lengths in [(1,), (9,), (3, 11, 7)]:
        assert_as_uncompiled(model, padded(sentences(*lengths), "left"))
    assert_as_uncompiled(
        model, {"input_ids": sentences(4)[0].repeat(3)[None]}, prompt_lookup_num_tokens=3
    )


def test_the_blocks_run_without_python():
    model, names = llama(), []
    expected = assert_as_uncompiled(model, inputs := padded(sentences(5)))
    sys.setprofile(lambda frame, *_: names.append(frame.f_code.co_name))
    try:
        assert torch.equal(generate(model, inputs, True).sequences, expected.sequences)
    finally:
        sys.setprofile(None)
    assert "create_causal_mask" in names and "rotate_half" not in names


def test_sampling_processors_criteria_and_streamers():
    class Collector:
        def __init__(self):
            self.tokens = []

        def put(self, tokens):
            self.tokens += tokens.flatten().tolist()

        def end(self):
            self.tokens.append("end")

    model, inputs, streamer = llama(), padded(sentences(5)), Collector()
    assert_as_uncompiled(model, do_sample=True, top_p=0.6, temperature=0.7, repetition_penalty=1.3)
    stop = [lambda ids, scores, **_: torch.tensor([ids.shape[1] >= 9])]
    only_7 = [lambda ids, scores: scores.index_fill(1, torch.tensor(7), 1e4)]
    generate(
        model, inputs, True, streamer=streamer, stopping_criteria=stop, logits_processor=only_7
    )
    assert streamer.tokens == [*inputs["input_ids"][0].tolist(), 7, 7, 7, 7, "end"]
    static = model.generate(**inputs, max_new_tokens=9, cache_implementation="static")
    assert torch.equal(static, generate(model, inputs, False, 9, min_new_tokens=0).sequences)


@pytest.mark.parametrize("spread, top_p", [(6, 0.9), (3, 0.8), (0.1, 0.9), (6, 0.0)])
def test_top_p_keeps_what_transformers_keeps(spread, top_p):
    scores = spread * torch.randn(3, 5000)
    assert torch.equal(PartialTopP(top_p)(None, scores), hf.TopPLogitsWarper(top_p)(None, scores))
    scores = hf.TopKLogitsWarper(50)(None, scores)
    assert torch.equal(PartialTopP(top_p)(None, scores), hf.TopPLogitsWarper(top_p)(None, scores))


@pytest.mark.parametrize("top_k", [3, 5000])
def test_draws_are_multinomials(top_k):
    scores = hf.TopKLogitsWarper(top_k)(None, torch.randn(4, 5000))
    torch.manual_seed(1)
    expected = [torch.multinomial(scores.softmax(-1), 1) for _ in range(20)]
    torch.manual_seed(1)
    choose = Chooser(samples=True)
    assert torch.equal(choose.preview(scores, 2), expected[2])
    assert all(torch.equal(choose(scores), tokens) for tokens in expected)


@pytest.mark.parametrize(
    "family", [lambda: families.llama(**LIVELY), pytest.param(gemma, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("turns", [(True, True), (False, True), (True, False)])
def test_a_cache_is_kept_across_turns(family, turns):
    model, (first, second) = quantized(family()), sentences(9, 4)
    answer = generate(model, padded([first]), turns[0])
    both = padded([torch.cat([answer.sequences[0], second])])
    cache = copy.deepcopy(cache_of(answer))
    ours = generate(model, both, turns[1], past_key_values=cache)
    torch.testing.assert_close(ours.logits, generate(model, both, False).logits, atol=2e-4, rtol=0)
    assert cache.get_seq_length() == ours.sequences.shape[1] - 1


def test_a_context_outgrows_the_cache():
    assert_as_uncompiled(llama(), new=270)


def test_an_assistant_changes_no_greedy_token():
    model, inputs = llama(), padded(sentences(7))
    assistant = families.llama(**LIVELY)
    quantize_(assistant, int4_weight_only(32))
    for helper in (assistant, copy.deepcopy(model)):
        ours = generate(model, inputs, True, new=20, assistant_model=helper)
        assert torch.equal(ours.sequences, generate(model, inputs, False, new=20).sequences)


def test_new_weights_are_seen_without_a_new_package(package_folder):
    model = llama()
    assert_as_uncompiled(model)
    files = set(package_folder.rglob("*.pt2"))
    for assign in (False, True):
        model.load_state_dict(llama().state_dict(), assign=assign)
        assert_as_uncompiled(model)
    qsubclass.dequantize_(model)
    widths = {
        "*.1.*.q_proj": gptq_intx(8, 32),
        "*.0.*.up_proj": gptq_intx(3, -1),
        "*": gptq_intx(4),
    }
    quantize_(model, widths, calibration=[torch.arange(90)[None]])
    assert_as_uncompiled(model)
    assert set(package_folder.rglob("*.pt2")) == files


@pytest.mark.slow
def test_a_cast_and_a_16_bit_cache():
    model, inputs = llama(), padded(sentences(30))
    expected = generate(model, inputs, False, new=2)
    compile_(model, cache_dtype=torch.float16)
    ours = generate(model, inputs, True, new=2)
    torch.testing.assert_close(ours.logits, expected.logits, atol=0.02, rtol=0)
    keys = cache_of(ours).layers[0].keys
    assert keys.dtype == torch.float32 and torch.equal(keys, keys.half().float())
    ours = generate(model.bfloat16(), inputs, True, new=1)
    torch.testing.assert_close(ours.logits[0], expected.logits[0], atol=0.2, rtol=0)


@pytest.mark.slow
def test_adapters_are_switched():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model, inputs = get_peft_model(llama(), config).eval(), padded(sentences(6))
    model.add_adapter("other", config)
    seen = []

    def check():
        ours = generate(model.eval(), inputs, True, new=1).logits[0]
        torch.testing.assert_close(ours, model(**inputs).logits[:, -1], atol=2e-4, rtol=0)
        assert not any(torch.allclose(ours, other, atol=1e-2) for other in seen)
        seen.append(ours)

    check()
    model.set_adapter("other")
    check()
    with model.disable_adapter():
        check()


def test_the_model_is_otherwise_as_it_was(tmp_path):
    model, inputs = llama(), padded(sentences(6))
    expected = assert_as_uncompiled(model, inputs).sequences
    torch.save(model, file := io.BytesIO())
    qsubclass.save_pretrained(model, tmp_path)
    twins = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model(**inputs, labels=inputs["input_ids"]).loss.backward()
    torch.export.export(model, (inputs["input_ids"],), {"use_cache": False})
    model.model.norm.weight.data.neg_()
    for twin in (*twins, qsubclass.from_pretrained(tmp_path)):
        assert torch.equal(generate(twin, inputs, True).sequences, expected)


@pytest.mark.slow
@pytest.mark.parametrize("family", [families.t5, lfm2, qwen3_5])
def test_each_kind_of_state(family):
    model = quantized(family())
    for lengths in [(9,), (3, 11, 7)]:
        assert_as_uncompiled(model, padded(sentences(*lengths), "left"), new=14)
    assert_as_uncompiled(model, num_beams=3)


@pytest.mark.slow
def test_an_int8_cache():
    model, inputs = quantized(qwen3()), padded(sentences(30, 140), "left")
    expected = generate(model, inputs, False, new=3)
    compile_(model, cache_dtype=torch.int8)
    forced = lambda row, ids: [int(expected.sequences[row, len(ids)])]  # noqa: E731
    ours = generate(model, inputs, True, new=3, prefix_allowed_tokens_fn=forced)
    error = (torch.stack(ours.logits) - torch.stack(expected.logits)).norm()
    assert 1e-4 < error / torch.stack(expected.logits).norm() < 0.03


@pytest.mark.slow
def test_another_process_loads_the_package_and_a_damaged_one_is_rebuilt(package_folder, tmp_path):
    model, inputs = llama(), {"input_ids": torch.arange(3, 9)[None]}
    expected = generate(model, inputs, True).sequences[0].tolist()
    qsubclass.save_pretrained(model, tmp_path)
    code = f"""
import pathlib, sys, torch, qsubclass
from qsubclass.storage import cache
assert qsubclass.kernels.cpu.load()
cache.cache_folder = lambda: pathlib.Path({str(package_folder)!r})
model = qsubclass.from_pretrained({str(tmp_path)!r})
qsubclass.compile_(model)
assert model.generate(torch.arange(3, 9)[None], max_new_tokens=8, min_new_tokens=8)[0].tolist() == {expected}
assert "qsubclass.generation.ahead" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    for file in package_folder.rglob("*.pt2"):
        os.truncate(file, file.stat().st_size // 2)
    packages._loaded.clear()
    assert_as_uncompiled(llama())


def test_other_modules_and_bad_arguments():
    layer = torch.nn.Linear(64, 8)
    quantize_(layer, int4_weight_only())
    expected = layer(x := torch.randn(20, 64))
    compile_(layer, fullgraph=True)
    torch.testing.assert_close(layer(x), expected)
    with pytest.raises(TypeError, match="for generative models"):
        compile_(layer, cache_dtype=torch.float16)
    with pytest.raises(TypeError, match=r"cache_dtype must be .* not torch\.int16"):
        compile_(families.llama(), cache_dtype=torch.int16)


def test_one_package_serves_every_type_and_rotation():
    before = len(packages._loaded)
    for names in (("bell3", "bell5"), ("iq4_nl", "nvfp4")):
        wide, other = (qsubclass.rounding(name, rotate=True) for name in names)
        table = {"lm_head": other, "*.embed_tokens": other}
        assert_as_uncompiled(llama(table | {"*.0.*.q_proj": other, "*.1.mlp": other, "*": wide}))
    assert len(packages._loaded) <= before + 1


def test_without_a_compiler_blocks_run_op_by_op(monkeypatch):
    model, inputs = llama(), padded(sentences(6, 3), "left")
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.warns(FallbackWarning, match="op by op") as caught:
        model.generate(**inputs, max_new_tokens=2)
    assert sum(one.category is FallbackWarning for one in caught) == 1
    assert_as_uncompiled(model, inputs)
