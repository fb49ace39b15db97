"""The kinds of file that came after those of `samples.py`. To add a release's:
`PYTHONPATH=tests python tests/release/more_samples.py tests/release/more/vN`.
"""

import hashlib
import json
import os
import sys
import tempfile
from pathlib import Path

import samples
import torch
import transformers as hf

import qsubclass
from qsubclass import FragmentLayout, gptq_auto, intx_weight_only, quantize_

AUTO = {"bits": gptq_auto(5.5), "vllm": gptq_auto(size=3000, target="vllm")}
WIDE = {
    "5": intx_weight_only(5, 32),
    "6": intx_weight_only(6, 32, symmetric=False),
    "fragment": intx_weight_only(3, 32, layout=FragmentLayout()),
}


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config = hf.LlamaConfig(
        vocab_size=512, num_attention_heads=2, tie_word_embeddings=True, **sizes
    )
    return samples.filled(hf.LlamaForCausalLM(config))


def digest(tensors):
    """Stands for the exact values, in less room. Adding zero makes -0.0 and 0.0 alike."""
    values = (tensor.dequantize().float().flatten() + 0.0 for tensor in tensors)
    return hashlib.sha256(torch.cat(list(values)).detach().numpy().tobytes()).hexdigest()


def command_line(folder):
    """A `gptq_auto` folder with a companion file, and the same weights as GGUF."""
    from gguf_tools import usual_tokenizer

    from qsubclass.cli import main

    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # so that no file holds this machine's paths
        llama().save_pretrained("source")
        usual_tokenizer().save_pretrained("source")
        Path("source/NOTES.md").write_text("Notes.\n")
        for name, flags in {"auto": [], "gguf": ["--target", "gguf"]}.items():
            assert main(["quantize", "source", str(folder / name), "--mean-bits", "6", *flags]) == 0
        os.chdir(folder)
    return {name: qsubclass.from_pretrained(folder / name) for name in ("auto", "gguf")}


@torch.no_grad()
def main(folder):
    folder.mkdir(parents=True)
    models = command_line(folder)
    for name, config in AUTO.items():
        models[name] = samples.mlp()
        work = folder / f"work-{name}"
        report = quantize_(models[name], config, calibration=samples.batches(), work_dir=work)
        (folder / f"report-{name}.json").write_text(report.to_json() + "\n")

    weight = samples.values(0, 24, 64)
    tensors = {k: qsubclass.AffineQuantizedTensor.from_float(weight, c) for k, c in WIDE.items()}
    torch.save(tensors, folder / "tensors.pt")
    torch.save({"plain": WIDE["5"], "auto": AUTO["bits"], "report": report}, folder / "values.pt")

    models["compiled"] = llama()
    quantize_(models["compiled"], intx_weight_only(4, 32))
    qsubclass.compile_(models["compiled"], cache_dtype=torch.float16)
    torch.save(models["compiled"], folder / "compiled.pt")

    expected = {name: digest(model.parameters()) for name, model in models.items()}
    expected["tensors"] = digest(tensors.values())
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
