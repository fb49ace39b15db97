"""llama.cpp's side of `gguf_kl.py`. Runs in an environment with `llama-cpp-python`.

Reads a job as JSON from standard input, and prints each file's KL from the one named "float" and
its tokens a second in each round.
"""

import json
import sys
import time

import llama_cpp
import numpy as np

PROMPT = 16


class Model:
    def __init__(self, file: str, length: int, threads: int) -> None:
        model = llama_cpp.llama_model_load_from_file(
            file.encode(), llama_cpp.llama_model_default_params()
        )
        if not model:
            raise RuntimeError(f"llama.cpp could not load {file}")
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = length
        settings.n_threads = settings.n_threads_batch = threads
        self.context = llama_cpp.llama_init_from_model(model, settings)
        self.width = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self.batch = llama_cpp.llama_batch_init(length, 0, 1)

    def feed(self, ids: list[int], start: int = 0) -> np.ndarray:
        """Logits [tokens, vocabulary] for the ids that follow the first `start` of the context."""
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), -1, start, -1)
        batch = self.batch
        batch.n_tokens = len(ids)
        for i, token in enumerate(ids):
            batch.token[i], batch.pos[i], batch.logits[i] = token, start + i, True
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
        if llama_cpp.llama_decode(self.context, batch):
            raise RuntimeError("llama_decode failed")
        logits = llama_cpp.llama_get_logits(self.context)
        return np.ctypeslib.as_array(logits, (len(ids), self.width))

    def log_probabilities(self, ids: list[int]) -> np.ndarray:
        logits = self.feed(ids)
        logits = logits - logits.max(-1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(-1, keepdims=True))

    def speed(self, ids: list[int], tokens: int) -> float:
        self.feed(ids[:PROMPT])
        start = time.perf_counter()
        for position in range(PROMPT, PROMPT + tokens):
            self.feed([ids[position % len(ids)]], position)
        return tokens / (time.perf_counter() - start)


def main() -> None:
    job = json.load(sys.stdin)
    windows = job["windows"]
    length = max(len(windows[0]), PROMPT + job["tokens"])
    llama_cpp.llama_backend_init()
    models = {name: Model(file, length, job["threads"]) for name, file in job["files"].items()}
    reference = models.pop("float", None)
    results = {name: {"kl": 0.0, "speeds": []} for name in models}
    for ids in windows if reference else ():
        expected = reference.log_probabilities(ids)
        weights = np.exp(expected)
        for name, model in models.items():
            kl = (weights * (expected - model.log_probabilities(ids))).sum(-1).mean()
            results[name]["kl"] += float(kl) / len(windows)
    for turn in range(job["rounds"]):
        for name in list(models)[:: -1 if turn % 2 else 1]:
            results[name]["speeds"].append(models[name].speed(windows[0], job["tokens"]))
    print(json.dumps(results))


if __name__ == "__main__":
    main()
