"""A reranker, from PyTorch to a C++ program that links no Python.

Usage: python 09_run_from_cpp.py [model]
"""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import qsubclass

name = sys.argv[1] if sys.argv[1:] else "cross-encoder/ms-marco-MiniLM-L6-v2"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32).eval()
torch.set_grad_enabled(False)

PASSAGES = [
    "Berlin has about 3.7 million inhabitants, which makes it Germany's largest city.",
    "Berlin is known for its museums and its nightlife.",
    "Bread rises because yeast turns sugar into carbon dioxide.",
    "A violin has four strings, which are tuned in fifths.",
]


def encode(query: str, passages: list[str]) -> tuple[torch.Tensor, ...]:
    pairs = tokenizer(
        [query] * len(passages), passages, padding=True, return_token_type_ids=True
    ).convert_to_tensors("pt")
    return pairs.input_ids, pairs.attention_mask, pairs.token_type_ids


class Scorer(torch.nn.Module):
    """Tensors in and one tensor out, which is what C++ passes."""

    def __init__(self) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, token_type_ids):
        return self.model(input_ids, attention_mask, token_type_ids).logits[:, 0]


# 1. Quantize. For your own model, calibrate on a few hundred real pairs.
scorer, inputs = Scorer(), encode("How many people live in Berlin?", PASSAGES[:3])
before = scorer(*inputs)
queries = ["Why does bread rise?", "How is a violin tuned?", "What is there to see in Berlin?"]
batches = [encode(query, PASSAGES) for query in queries]
qsubclass.quantize_(scorer, qsubclass.gptq_int4(group_size=64), calibration=batches)

# 2. Export, for any batch and length, and compile ahead of time.
sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
program = torch.export.export(scorer, batches[0], dynamic_shapes=(sizes,) * 3)
with tempfile.TemporaryDirectory() as folder:
    package = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/model.pt2")

    # 3. Build the program against libtorch. The copy inside the torch package will do.
    libtorch, runner = Path(torch.__file__).parent, f"{folder}/run_package"
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    source = Path(__file__).with_name("run_package.cpp")
    flags = "-std=c++20", f"-I{libtorch}/include", f"-L{libtorch}/lib", f"-Wl,-rpath,{libtorch}/lib"
    libraries = "-ltorch_cpu", "-lc10", "-ldl"
    subprocess.run([*compiler, source, *flags, *libraries, "-o", runner], check=True)

    # 4. Run it on the package and the kernel library. Those three files are all that you ship.
    numbers = [*inputs[0].shape, *torch.stack(inputs).flatten().tolist()]
    command = [runner, qsubclass.kernel_library(), package]
    printed = subprocess.check_output(command, input=" ".join(map(str, numbers)), text=True)

from_cpp = torch.tensor([float(word) for word in printed.split()])
torch.testing.assert_close(from_cpp, scorer(*inputs), rtol=1e-4, atol=1e-4)
for label, scores in (("float", before), ("int4 in Python", scorer(*inputs)), ("C++", from_cpp)):
    print(f"{label:>14}:", *(f"{score:8.4f}" for score in scores))
