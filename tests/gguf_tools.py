"""The real llama.cpp, and tiny models and tokenizers to give it."""

import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
import transformers as hf
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from qsubclass import AffineQuantizedTensor
from qsubclass.checkpoints import open_sink

VOCABULARY = 512
TEXTS = [
    "The quick brown fox isn't there; it's 12345 miles away, I'M sure.",
    "def f(x):\n\tif x >= 1000:\r\n        return camelCase[0]  # path/to\n\n\n",
    "emoji: 🦙🚀 👩‍👩‍👧 café",
    "你好，世界。今天是2024年",
    "two  spaces   and 3  45 trailing ",
]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


class LlamaCpp:
    """The installation that QSUBCLASS_LLAMA_CPP names, or that has llama-quantize on the PATH."""

    def __init__(self, prefix):
        self.prefix, self.folder = prefix, tempfile.TemporaryDirectory()
        self.driver, source = Path(self.folder.name, "driver"), Path(__file__).parent
        flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
        self.run(
            "cc", source / "llama_cpp_driver.c", "-o", self.driver, *flags, "-lllama", "-lggml"
        )

    def run(self, *command, lines=()):
        text = "".join(f"{line}\n" for line in lines).encode()
        done = subprocess.run(command, input=text, capture_output=True, timeout=120)
        assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
        return done.stdout

    def tool(self, name, *arguments):
        return self.run(self.prefix / "bin" / name, *arguments)

    def logits(self, file, ids):
        data = self.run(self.driver, "logits", file, lines=[" ".join(map(str, ids.tolist()))])
        return torch.frombuffer(bytearray(data), dtype=torch.float32).view(len(ids), -1)

    def tokens(self, file, texts):
        data = self.run(self.driver, "tokens", file, lines=[text.encode().hex() for text in texts])
        return [list(map(int, line.split())) for line in data.splitlines()]


@functools.cache
def llama_cpp():
    found = shutil.which("llama-quantize")
    prefix = os.environ.get("QSUBCLASS_LLAMA_CPP") or (found and Path(found).resolve().parents[1])
    if not prefix or not Path(prefix, "include/llama.h").is_file():
        pytest.skip("needs llama.cpp with its headers: put it on PATH, or set QSUBCLASS_LLAMA_CPP")
    return LlamaCpp(Path(prefix))


def tiny(model_type="llama", **changes):
    """With weights large enough that a wrong rotation, norm or bias shows in the logits."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    if model_type == "qwen3_moe":
        sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        sizes["norm_topk_prob"] = True
    config = hf.AutoConfig.for_model(model_type, **{"vocab_size": VOCABULARY, **sizes, **changes})
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            weight.data.normal_(0, weight.shape[-1] ** -0.5)
        else:
            weight.data.normal_(name.endswith("weight"), 0.3)
    return model


def byte_level(*splits, use_regex=False, ignore_merges=False, bos=False):
    """Its merges are learnt without splitting, so that they cross every rule's boundaries."""
    core = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    trainer = trainers.BpeTrainer(vocab_size=480, special_tokens=["<s>", "</s>"], **options)
    pairs = [text[i : i + 2] for text in TEXTS for i in range(len(text))]
    core.train_from_iterator(TEXTS + pairs * 2, trainer)
    steps = [
        pre_tokenizers.Split(Regex(s), "isolated") if isinstance(s, str) else s for s in splits
    ]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    if bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
    tokenizer.add_tokens(["<think>"])
    return tokenizer


@functools.cache
def usual_tokenizer():
    return byte_level(use_regex=True)


def values(model):
    return {
        name: weight.dequantize(torch.float32)
        if isinstance(weight, AffineQuantizedTensor)
        else weight.float()
        for name, weight in model.state_dict().items()
    }


def relative_error(actual, expected):
    """The median over tokens: rounding may change an odd token's choice of experts."""
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def write_model(model, file, tokenizer):
    """A model, quantized or not, as a file of this name."""
    sink = open_sink("gguf", model, tokenizer)
    sink.warn()
    sink.write(file.parent)
    (file.parent / sink.file).rename(file)
