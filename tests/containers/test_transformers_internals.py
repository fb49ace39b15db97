"""transformers' private parts that loading and saving rely on."""

import copy

import families
import pytest
import torch
import transformers as hf
from checkpoints import Q_PROJ, random_llama, save_quietly
from safetensors.torch import load_file
from transformers.core_model_loading import Chunk, WeightConverter

from qsubclass.generation import upstream as generating
from qsubclass.models import upstream


def test_a_model_is_built_without_weights_and_initialized_in_part():
    config = families.llama().config
    with torch.device("meta"), upstream.meta_safe_creation():
        model = upstream.construct(hf.LlamaForCausalLM, config, dtype=torch.bfloat16)
    assert {(p.device.type, p.dtype) for p in model.parameters()} == {("meta", torch.bfloat16)}
    head, table = model.to_empty(device="cpu").lm_head.weight, model.model.embed_tokens.weight
    head.data.fill_(7), table.data.fill_(7)
    upstream.mark_initialized(head)
    model.initialize_weights()
    assert (head == 7).all() and not (table == 7).any()


def test_t5_keeps_a_layer_in_float32():
    model = families.t5()
    model.config.dtype = torch.float16
    dtypes = [
        upstream.loaded_dtype(model, f"a.{name}.weight", torch.float16) for name in ("wo", "wi")
    ]
    assert dtypes == [torch.float32, torch.float16]


def test_keys_that_may_be_missing_or_spare():
    model = families.t5()
    theirs = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
    assert upstream.may_be_spare(model, theirs) and not upstream.may_be_spare(model, "ours")
    upstream.allow_spare(model, "ours")
    assert upstream.may_be_spare(model, theirs) and upstream.may_be_spare(model, "ours")
    with torch.device("meta"):
        bart = hf.BartForConditionalGeneration(hf.BartConfig(encoder_layers=1, decoder_layers=1))
    assert upstream.optional_names(bart) == ["final_logits_bias"]


def test_conversions_go_both_ways_and_can_be_turned_off(tmp_path):
    model, name = families.mixtral(), "model.layers.0.mlp.experts.gate_up_proj"
    stored = upstream.to_checkpoint(model, {name: model.get_parameter(name)})
    assert len(stored) == 8
    table = upstream.Conversions(model)
    keys = sorted(stored, key=table.key_order)
    assert {table.rename(key)[0] for key in keys} == {name}
    back = table.convert(name, [(key, table.rename(key)[1], stored[key]) for key in keys])
    assert torch.equal(back[name], model.get_parameter(name))
    upstream.save_unconverted(model)
    model.save_pretrained(tmp_path)
    assert name in load_file(tmp_path / "model.safetensors")


def test_adapters_and_remote_code_are_noticed():
    from peft import LoraConfig

    class Own(hf.LlamaForCausalLM):
        pass

    model = Own(families.llama().config)
    assert not upstream.saves_only_adapters(model) and not upstream.has_own_code(model)
    model.add_adapter(LoraConfig(target_modules=["q_proj"]))
    Own.register_for_auto_class("AutoModelForCausalLM")
    assert upstream.saves_only_adapters(model) and upstream.has_own_code(model)


def test_the_parts_of_generate_that_the_decoding_loop_uses():
    model, ids, seen = families.llama(), torch.tensor([[5, 6, 7]]), []

    def loop(model, input_ids, logits_processor, stopping_criteria, generation_config, **inputs):
        assert generating.pad_token(generation_config) == 0
        seen.append(generating.prefill(model, input_ids, generation_config, copy.deepcopy(inputs)))
        arguments = input_ids, logits_processor, stopping_criteria, generation_config
        return generating.own_loop(model, *arguments, **inputs)

    expected = model.generate(ids, max_new_tokens=2)
    assert torch.equal(model.generate(ids, max_new_tokens=2, custom_generate=loop), expected)
    assert seen[0].logits[0, -1].argmax() == expected[0, 3]
    model(ids, output_hidden_states=True)
    assert not generating.has_foreign_hooks(model.model.layers[0])


def test_the_attention_implementation_is_seen():
    assert generating.uses_sdpa(families.llama())
    assert not generating.uses_sdpa(families.llama(attn_implementation="eager"))


def test_who_takes_a_static_cache():
    local = hf.GPTNeoConfig(
        hidden_size=8, num_heads=1, num_layers=1, attention_types=[[["local"], 1]]
    )
    assert generating.takes_static_cache(families.llama())
    assert not generating.takes_static_cache(hf.GPTNeoForCausalLM(local))


def test_the_initializers_do_what_initialize_weights_does():
    with torch.device("meta"):
        ours, theirs = (hf.LlamaForCausalLM(families.llama().config) for _ in range(2))
    for model in (ours, theirs):
        for weight in model.to_empty(device="cpu").parameters():
            weight.data.fill_(7)
    torch.manual_seed(1)
    theirs.initialize_weights()
    torch.manual_seed(1)
    for initialize in upstream.initializers(ours):
        initialize()
    assert not any((weight == 7).any() for weight in ours.parameters())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_whether_their_compressed_tensors_reader_unpacks_while_loading(tmp_path):
    pytest.importorskip("compressed_tensors")
    save_quietly(random_llama(4, 32), tmp_path)
    request = hf.CompressedTensorsConfig(dequantize=True)
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=request)
    untouched = not hasattr(model.get_submodule(Q_PROJ), "weight_scale")
    assert upstream.unpacks_while_loading() == untouched


def test_who_generates_from_parts():
    models = families.t5(), families.whisper(), families.llama(), families.vit()
    assert list(map(upstream.generates_from_parts, models)) == [True, True, False, False]


def test_tables_that_old_releases_stored_are_obsolete():
    old = ["model.layers.0.self_attn.rotary_emb.inv_freq", "h.0.attn.bias", "h.0.attn.masked_bias"]
    assert all(map(upstream.is_obsolete, old))
    current = [*families.llama().state_dict(), *families.gpt2().state_dict()]
    assert not any(map(upstream.is_obsolete, current))


def test_conversions_that_split_a_weight_or_only_rename_it():
    table, block = upstream.Conversions(families.mixtral()), "model.layers.0"
    assert table.split_weights() == []
    stored, ours = f"{block}.block_sparse_moe", f"{block}.mlp"
    assert table.only_renames(f"{stored}.gate", f"{ours}.gate", "qweight")
    assert not table.only_renames(f"{stored}.experts.0.w1", f"{ours}.experts", "qweight")
    table._converters = [WeightConverter("ab.weight", ["a.weight", "b.weight"], [Chunk(dim=0)])]
    assert table.split_weights() == ["ab.weight"]


def mamba():
    config = hf.MambaConfig(**families.TEXT, hidden_size=8, state_size=2, num_hidden_layers=1)
    return hf.MambaForCausalLM(config)


def test_who_takes_a_dynamic_cache():
    assert generating.takes_dynamic_cache(families.llama())
    assert not generating.takes_dynamic_cache(mamba())


@torch.no_grad()
def test_forwards_give_the_logits_of_one_long_call():
    model, ids = families.llama(), torch.stack(families.sentences(8, 8))
    outputs = generating.forwards(model, {"input_ids": ids[:, :5]}, ids, (5, 1, 2))
    logits = torch.stack([output.logits[:, -1] for output in outputs], 1)
    torch.testing.assert_close(logits, model(ids).logits[:, [4, 5, 7]])
    assert generating.cache_argument(model) in ("cache", "past_key_values")


def test_a_detour_takes_a_modules_calls_and_is_not_copied():
    layer, x = torch.nn.Identity(), torch.ones(1)
    vars(layer)[generating.DETOUR] = torch.neg
    assert (layer(x), generating.call_plainly(layer, x), copy.deepcopy(layer)(x)) == (-1, 1, 1)
    layer.register_forward_hook(print), layer.register_forward_pre_hook(print)
    assert all(vars(layer)[name] for name in generating.HOOKS)
    with torch.nn.modules.module.register_module_forward_pre_hook(print):
        assert generating.has_global_hooks()
    assert not generating.has_global_hooks()


def test_the_layers_of_a_cache():
    full, sliding = hf.DynamicLayer(), hf.cache_utils.DynamicSlidingWindowLayer(4)
    (recurrent,) = hf.DynamicCache(config=mamba().config).layers
    for ask in (generating.appends_plainly, generating.has_only_keys):
        assert list(map(ask, (full, sliding, recurrent))) == [True, True, False]
    assert (generating.window_of(full), generating.window_of(sliding)) == (None, 4)
    assert type(full).crop is generating.plain_crop() is not type(sliding).crop
    generating.initialize(sliding, torch.empty(0))
    assert sliding.is_initialized and vars(sliding).keys() >= set(generating.KEY_FIELDS)
    assert not generating.records_past(sliding)
    sliding.activate_past_recording()
    assert generating.records_past(sliding)
    own, cross = hf.DynamicCache(), hf.DynamicCache()
    assert list(generating.parts_of(hf.EncoderDecoderCache(own, cross)).values()) == [own, cross]
    assert not generating.parts_of(hf.StaticCache(families.llama().config, 4))


def test_what_a_call_of_generate_will_use():
    model = families.llama()
    model.generation_config.num_beams = 3
    config = generating.settled(model, {"do_sample": True, "input_ids": None})
    assert (config.num_beams, config.do_sample) == (3, True)
    assert generating.has_usual(model)
    model.prepare_inputs_for_generation = print
    assert not generating.has_usual(model) and generating.has_usual(model, "_sample")
    assert "sdpa_attention_forward" in [f.__name__ for f in generating.attention_functions()]


def test_whoever_watches_a_forward_is_seen():
    model, seen = families.llama(), []
    model.model.layers[0].register_forward_hook(
        lambda *_: seen.append((generating.collects_outputs(), generating.is_intercepted()))
    )
    model(ids := torch.ones(1, 2).long())
    model(ids, output_hidden_states=True)
    with torch.device("cpu"):
        model(ids)
    assert seen == [(False, False), (True, False), (False, True)]
