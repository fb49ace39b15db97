"""A sentence encoder beside onnxruntime's dynamic int8: speed, and cosine to the float model.

    python benchmarks/encoder.py --text DIR [--model NAME] [--rounds 7]

Each is timed from tokens to hidden states, in turns. Calibration is on other texts.
"""

import argparse
import copy
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import onnxruntime
import torch
import transformers as hf
from onnxruntime.quantization import QuantType, quantize_dynamic

import qsubclass as qs

CONFIGS = {
    "int4": qs.gptq_int4(64, activations="int8"),
    "5 bits": qs.gptq_intx(5, 128, activations="int8"),
    "6 bits": qs.gptq_intx(6, 128, activations="int8"),
}
INPUTS = ["input_ids", "attention_mask"]


def sentences(file: Path) -> list[str]:
    found = (one.strip() for one in file.read_text("utf-8").split(" . "))
    return [one for one in found if 40 < len(one) < 200 and "=" not in one]


def peer(model: torch.nn.Module, example: dict) -> Callable[[dict], torch.Tensor]:
    with tempfile.TemporaryDirectory() as folder:
        shapes = {name: {0: "batch", 1: "length"} for name in INPUTS}
        program = torch.onnx.export(model, (), kwargs=example, dynamic_shapes=shapes, verbose=False)
        for value in (v for node in program.model.graph for v in (*node.inputs, *node.outputs)):
            if value is not None and value.is_initializer():
                value.shape = None  # the quantizer transposes some, and then infers shapes anew
        program.save(f"{folder}/float.onnx")
        quantize_dynamic(f"{folder}/float.onnx", f"{folder}/int8.onnx", weight_type=QuantType.QInt8)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(f"{folder}/int8.onnx", options)
    return lambda batch: torch.from_numpy(
        session.run(None, {k: batch[k].numpy() for k in INPUTS})[0]
    )


def seconds(run: Callable[[dict], torch.Tensor], batch: dict, repeats: int) -> float:
    time.sleep(0.2)  # the other library's threads spin for a while
    run(batch)
    start = time.perf_counter()
    for _ in range(repeats):
        run(batch)
    return (time.perf_counter() - start) / repeats


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="WikiText-2's folder")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    tokenizer = hf.AutoTokenizer.from_pretrained(args.model)
    model = hf.AutoModel.from_pretrained(args.model, dtype=torch.float32).eval()

    def tokens(texts: list[str]) -> dict:
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        return {name: batch[name] for name in INPUTS}

    seen, unseen = (sentences(next(args.text.glob(f"*{part}*"))) for part in ("valid", "test"))
    query, many = tokens(["How deep is the river at the old bridge?"]), tokens(unseen[:64])
    runs = {"onnxruntime": peer(model, many)}
    for name, config in CONFIGS.items():
        ours = copy.deepcopy(model)
        qs.quantize_(
            ours, config, calibration=[tokens(seen[i : i + 32]) for i in range(0, 128, 32)]
        )
        qs.compile_(ours)
        runs[name] = lambda batch, ours=ours: ours(**batch)[0]

    def pooled(states: torch.Tensor) -> torch.Tensor:
        return (states * many["attention_mask"][..., None]).sum(1)

    exact, times = pooled(model(**many)[0]), {name: [] for name in runs}
    for _ in range(args.rounds):
        for name, run in runs.items():
            times[name].append((seconds(run, query, 50), seconds(run, many, 1)))
    for name, run in runs.items():
        cosine = torch.cosine_similarity(pooled(run(many)), exact).mean()
        line = f"{name:12} cosine {cosine:.4f}"
        for i, what in enumerate(("one query", "64 texts")):
            pairs = zip(times[name], times["onnxruntime"], strict=True)
            ratio = statistics.median(theirs[i] / own[i] for own, theirs in pairs)
            own = statistics.median(one[i] for one in times[name])
            line += f"; {what} {1e3 * own:.2f} ms, {ratio:.2f}x"
        print(line)


if __name__ == "__main__":
    main()
