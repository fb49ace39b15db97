"""Checkpoints as other and older writers leave them."""

import json

import pytest
import torch
from checkpoints import (
    Q_PROJ,
    WIDE,
    assert_same_model,
    assert_same_weights,
    edit_json,
    edit_settings,
    edit_tensors,
    random_llama,
    save_quietly,
)
from families import llama
from reference import random_weight

from qsubclass import (
    CheckpointError,
    FallbackWarning,
    from_pretrained,
    int8_dynamic,
    intx_weight_only,
    quantize_,
)


@pytest.mark.parametrize(
    ("format", "file", "settings"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 128}),
        ("gptq", "quantize_config.json", {"bits": "4", "group_size": 128.0, "sym": "True"}),
        ("gptq", "quant_config.json", {"wbits": 4, "desc_act": False}),
        ("gptq_v2", "quantize_config.json", {"w_bit": 4, "method": "GPTQ", "format": "GPTQ_V2"}),
        ("marlin", "quantize_config.json", {"bits": 4, "is_marlin_format": True}),
        ("marlin", "quantize_config.json", {"bits": 4, "quant_method": "marlin"}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 128, "zero_point": True}),
    ],
)
def test_old_names_and_aliases(tmp_path, format, file, settings):
    model = random_llama(4, 128, sizes=WIDE)
    save_quietly(model, tmp_path, format)
    (tmp_path / "quantize_config.json").unlink(missing_ok=True)
    edit_json(tmp_path / "config.json", lambda config: config.pop("quantization_config"))
    (tmp_path / file).write_text(json.dumps(settings))
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-128g.safetensors")
    assert_same_weights(from_pretrained(tmp_path), model)


@pytest.mark.parametrize("format", ["compressed-tensors", "gptq_v2", "awq"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_bom_crlf_and_letter_case(tmp_path, format, encoding):
    model = random_llama(4, 16, False)
    for file in save_quietly(model, tmp_path, format, max_shard_size=4000).glob("*.json"):
        text = file.read_text()
        words = "compressed-tensors pack-quantized group int gptq gptq_v2 awq gemm float32 llama"
        for word in words.split():
            text = text.replace(f': "{word}"', f': "{word.upper()}"')
        file.write_text(text, encoding=encoding, newline="\r\n")
    assert_same_model(from_pretrained(tmp_path), model)


def test_an_old_gptq_file_without_g_idx_but_with_spare_tensors(tmp_path, recwarn):
    model = random_llama(4, -1, sizes={"tie_word_embeddings": True})

    def age(tensors):
        for key in [key for key in tensors if key.endswith("g_idx")]:
            del tensors[key]
        tensors[f"{Q_PROJ}.bias"] = torch.zeros(32)
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()

    edit_tensors(save_quietly(model, tmp_path, "gptq"), age)
    edit_settings(tmp_path, lambda settings: settings.pop("group_size"))
    loaded = from_pretrained(tmp_path)
    assert not recwarn
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert_same_model(loaded, model)


def test_a_bias_that_the_architecture_lacks_is_kept(tmp_path):
    model = random_llama(4, 32)
    model.get_submodule(Q_PROJ).bias = torch.nn.Parameter(torch.randn(32))
    assert_same_model(from_pretrained(save_quietly(model, tmp_path, "gptq")), model)


def test_dynamic_rules(tmp_path):
    model = random_llama(4, 32)
    model.get_submodule(Q_PROJ).weight = torch.nn.Parameter(random_weight(32, 32, 8, 16)[0], False)
    rules = {
        "self_attn": {"bits": 2},  # anchored at the start, so it matches nothing
        r"+:.*\.q_pr": {"bits": 8, "group_size": 16},
        r".*\.q_proj": {"bits": 3},
    }
    edit_settings(save_quietly(model, tmp_path, "gptq"), lambda s: s.update(dynamic=rules))
    assert_same_weights(from_pretrained(tmp_path), model)
    edit_settings(tmp_path, lambda settings: settings["dynamic"].update({"-:.*q_proj": {}}))
    with pytest.raises(
        CheckpointError, match=r"q_proj.qweight' is quantized, but .*'-:\.\*q_proj'"
    ):
        from_pretrained(tmp_path)


def test_old_compressed_tensors(tmp_path):
    """Ten 3-bit values a word, zero points as bytes, no strategy, and the config's old key."""
    model = random_llama(3, 16, False)

    def age(tensors):
        affine = model.get_submodule(Q_PROJ).weight.unpack()
        tens = torch.nn.functional.pad(affine.codes, (0, 8)).view(32, 4, 10).long()
        tensors[f"{Q_PROJ}.weight_packed"] = (tens * 8 ** torch.arange(10)).sum(-1).int()
        tensors[f"{Q_PROJ}.weight_zero_point"] = affine.zeros.to(torch.int8) - 4

    def rename(config):
        settings = config["compression_config"] = config.pop("quantization_config")
        del settings["config_groups"]["group_0"]["weights"]["strategy"], settings["quant_method"]
        settings["sparsity_config"] = {"format": "dense"}

    edit_tensors(save_quietly(model, tmp_path), age)
    edit_json(tmp_path / "config.json", rename)
    assert_same_weights(from_pretrained(tmp_path), model)


def test_targets_by_name_then_pattern_then_class(tmp_path):
    model = random_llama(4, 32)
    for name, bits in [("q", 8), ("k", 2)]:
        layer = model.get_submodule(f"model.layers.0.self_attn.{name}_proj")
        layer.weight = torch.nn.Parameter(random_weight(*layer.weight.shape, bits, 32)[0], False)
    targets = {4: "Linear", 2: "re:.*[qk]_proj", 8: Q_PROJ}
    groups = {
        str(bits): {"targets": [target], "weights": {"num_bits": bits, "group_size": 32}}
        for bits, target in targets.items()
    }
    edit_settings(save_quietly(model, tmp_path), lambda s: s.update(config_groups=groups))
    assert_same_weights(from_pretrained(tmp_path), model)


def test_dynamic_inputs_with_another_granularity_warn(tmp_path):
    model = random_llama(4, 32)
    quantize_(model, {"lm_head": int8_dynamic()})

    def edit(settings):
        for group in settings["config_groups"].values():
            group["input_activations"] = {"dynamic": True, "strategy": "token"}

    edit_settings(save_quietly(model, tmp_path), edit)
    with pytest.warns(FallbackWarning, match="one scale for each token and weight group"):
        from_pretrained(tmp_path)


def test_awq_scales_on_an_activation(tmp_path):
    model, scales = random_llama(4, 32), torch.rand(64) + 0.5
    save_quietly(model, tmp_path, "awq")
    edit_tensors(tmp_path, lambda t: t.update({"model.layers.0.mlp.act_fn.scales": scales}))
    loaded, x = from_pretrained(tmp_path), torch.randn(3, 64)
    torch.testing.assert_close(loaded.model.layers[0].mlp.act_fn(x), x * x.sigmoid() / scales)
    assert_same_model(from_pretrained(save_quietly(loaded, tmp_path, "awq")), loaded)
    with pytest.raises(ValueError, match="only format='awq'"):
        save_quietly(loaded, tmp_path, "gptq")


def test_of_two_patterns_the_one_that_sorts_first_wins(tmp_path):
    model = llama()
    quantize_(model, {"*.down_proj": intx_weight_only(8, 32), "*": intx_weight_only(4, 32)})

    def edit(settings):
        groups = {
            group["weights"]["num_bits"]: group for group in settings["config_groups"].values()
        }
        groups[4]["targets"], groups[8]["targets"] = ["re:.*proj$"], ["re:.*down_proj$"]
        settings["config_groups"] = {"group_0": groups[4], "group_1": groups[8]}

    edit_settings(save_quietly(model, tmp_path), edit)
    assert_same_model(from_pretrained(tmp_path), model)


def test_a_pattern_that_backtracks_is_quick_or_named(tmp_path, monkeypatch):
    monkeypatch.setattr("qsubclass.formats.settings._MATCHING_SECONDS", 0.2)
    model = random_llama()
    edit_settings(
        save_quietly(model, tmp_path), lambda s: s["ignore"].append(r"re:(\w+\.?)*lm_head")
    )
    assert_same_model(from_pretrained(tmp_path), model)
    edit_settings(tmp_path, lambda settings: settings["ignore"].append(r"re:((.*)\2?)*(?=\d\d)"))
    with pytest.raises(CheckpointError, match="takes too long to match"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("packing", ["auto_round", "auto_round:gptqmodel"])
def test_auto_rounds_packings_with_true_zero_points(packing, tmp_path):
    model = random_llama(4, 32, False)
    theirs = {"quant_method": "auto-round", "packing_format": packing, "data_type": "int"}

    def edit(settings):
        settings.clear()
        settings |= theirs | {"bits": 4, "group_size": 32, "sym": False}

    edit_settings(save_quietly(model, tmp_path, "gptq_v2"), edit)
    assert_same_model(from_pretrained(tmp_path), model)


def test_a_hub_cache_needs_only_transformers_files(tmp_path):
    """Its list of the repository's files names some for another library, which it never fetched."""
    model, commit, repo = random_llama(), "0" * 40, tmp_path / "models--some--model"
    save_quietly(model, repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    names = ["config.json", "model.safetensors", "params.json", "consolidated.safetensors"]
    (repo / "trees").mkdir()
    files = {name: {"size": 1, "blob_id": commit} for name in names}
    (repo / "trees" / f"{commit}.json").write_text(
        json.dumps({"format_version": 1, "files": files})
    )
    assert_same_model(
        from_pretrained("some/model", cache_dir=tmp_path, local_files_only=True), model
    )
