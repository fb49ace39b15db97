"""A tiny diffusion transformer and its pipeline, through diffusers' own calls."""

import subprocess
import sys

import pytest
import torch
from families import assert_equal_weights, quantized
from reference import assert_near

from qsubclass import dequantize_, gptq_int4, int4_weight_only, quantize_

diffusers = pytest.importorskip("diffusers")
DiT = diffusers.DiTTransformer2DModel


@pytest.fixture
def pipe():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 2}
    transformer = DiT(**sizes, sample_size=8, out_channels=8).eval()
    vae = diffusers.AutoencoderKL(block_out_channels=(32,)).eval()
    pipe = diffusers.DiTPipeline(transformer, vae, diffusers.DDIMScheduler())
    pipe.set_progress_bar_config(disable=True)
    return pipe


def draw(pipe, seed=0, labels=(1, 2)):
    generator = torch.Generator().manual_seed(seed)
    images = pipe(list(labels), generator=generator, num_inference_steps=3, output_type="np").images
    return torch.from_numpy(images)


def test_calibrate_save_and_reload_a_pipeline_in_a_new_process(pipe, tmp_path):
    before = draw(pipe)
    report = quantize_(pipe.transformer, gptq_int4(32), calibration=lambda: draw(pipe, 1, range(8)))
    assert max(layer.tokens for layer in report.layers) == 3 * 16 * 16  # steps, images, patches
    assert "pos_embed.proj.weight" not in quantized(pipe.transformer)  # a convolution
    assert_near(draw(pipe), before, 0.2)
    pipe.save_pretrained(tmp_path)
    code = """
import sys, torch, qsubclass, diffusers
pipe = diffusers.DiffusionPipeline.from_pretrained(sys.argv[1])
weight = pipe.transformer.transformer_blocks[0].attn1.to_q.weight
assert isinstance(weight, qsubclass.AffineQuantizedTensor)
generator = torch.Generator().manual_seed(0)
images = pipe([1, 2], generator=generator, num_inference_steps=3, output_type="np").images
torch.save(torch.from_numpy(images), sys.argv[1] + "/images.pt")
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    assert_near(torch.load(tmp_path / "images.pt"), draw(pipe), 1e-4)


@pytest.mark.parametrize("shard", ["10GB", "100KB"])
def test_a_model_is_quantized_as_it_loads(shard, pipe, tmp_path):
    pipe.transformer.save_pretrained(tmp_path / "float", max_shard_size=shard)
    model = DiT.from_pretrained(tmp_path / "float", quantization_config=int4_weight_only(32))
    quantize_(pipe.transformer, int4_weight_only(32))
    assert_equal_weights(model, pipe.transformer)
    model.save_pretrained(tmp_path / "out", max_shard_size=shard)
    loaded = DiT.from_pretrained(tmp_path / "out")
    assert_equal_weights(loaded, model)
    assert loaded.to(torch.bfloat16).dtype == torch.bfloat16
    dequantize_(model)
    model.save_pretrained(tmp_path / "out")
    assert not quantized(DiT.from_pretrained(tmp_path / "out"))


def test_a_pipeline_is_quantized_as_it_loads(pipe, tmp_path):
    from qsubclass.integrations.diffusers import QSubclassConfig

    pipe.save_pretrained(tmp_path)
    request = diffusers.PipelineQuantizationConfig(
        quant_mapping={"transformer": QSubclassConfig(int4_weight_only(32))}
    )
    loaded = diffusers.DiTPipeline.from_pretrained(tmp_path, quantization_config=request)
    quantize_(pipe.transformer, int4_weight_only(32))
    assert not quantized(loaded.vae)
    assert_near(draw(loaded), draw(pipe), 1e-4)
