"""transformers' private parts that loading and saving rely on."""

import copy

import families
import torch
import transformers as hf
from safetensors.torch import load_file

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
    generating.edit_logits_processors(model, lambda processors: seen.append("edit") or processors)
    assert torch.equal(model.generate(ids, max_new_tokens=2, custom_generate=loop), expected)
    assert seen[0] == "edit" and seen[1].logits[0, -1].argmax() == expected[0, 3]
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
