"""A decoder in the manner of gpt-fast: quantize, compile, save, load and export it."""

import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import qsubclass


class Cache(nn.Module):
    def __init__(self, heads: int, length: int, size: int) -> None:
        super().__init__()
        self.register_buffer("keys", torch.zeros(1, heads, length, size))
        self.register_buffer("values", torch.zeros(1, heads, length, size))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.kv_cache = heads, None
        self.attention_norm, self.ffn_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.wqkv, self.wo = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.w1, self.w3 = nn.Linear(width, 4 * width, False), nn.Linear(width, 4 * width, False)
        self.w2 = nn.Linear(4 * width, width, False)

    def forward(self, x: Tensor, input_pos: Tensor, mask: Tensor) -> Tensor:
        qkv = self.wqkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        cache = self.kv_cache
        cache.keys[:, :, input_pos], cache.values[:, :, input_pos] = k, v
        seen = F.scaled_dot_product_attention(q, cache.keys, cache.values, mask)
        x = x + self.wo(seen.transpose(1, 2).flatten(2))
        h = self.ffn_norm(x)
        return x + self.w2(F.silu(self.w1(h)) * self.w3(h))


class Decoder(nn.Module):
    def __init__(self, vocabulary: int = 500, width: int = 64, layers: int = 2) -> None:
        super().__init__()
        self.tok_embeddings = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(1024, width)
        self.layers = nn.ModuleList(Block(width, width // 32) for _ in range(layers))
        self.norm, self.output = nn.RMSNorm(width), nn.Linear(width, vocabulary, False)

    def setup_caches(self, length: int) -> "Decoder":
        self.causal_mask = torch.ones(length, length, dtype=torch.bool).tril()
        for block in self.layers:
            block.kv_cache = Cache(block.heads, length, 32)
        return self

    def forward(self, idx: Tensor, input_pos: Tensor) -> Tensor:
        x = self.tok_embeddings(idx) + self.positions(input_pos)
        mask = self.causal_mask[None, None, input_pos]
        for block in self.layers:
            x = block(x, input_pos, mask)
        return self.output(self.norm(x))


def generate(model: nn.Module, step: nn.Module, prompt: Tensor, count: int) -> list[int]:
    """`model` reads the prompt into the cache, and `step` goes on a token at a time."""
    length = prompt.shape[1]
    tokens = [model(prompt, torch.arange(length))[:, -1:].argmax(-1)]
    for position in range(length, length + count - 1):
        tokens.append(step(tokens[-1], torch.tensor([position])).argmax(-1))
    return torch.cat(tokens, 1)[0].tolist()


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    model = Decoder().setup_caches(64).eval()

    # A batch is the arguments of one call. What it writes to the cache is undone.
    batches = [(torch.randint(500, (1, 48)), torch.arange(48)) for _ in range(8)]
    report = qsubclass.quantize_(model, qsubclass.gptq_int4(group_size=64), calibration=batches)
    print("output stays float:", report.skipped["output"])

    prompt = torch.randint(500, (1, 8))
    expected = generate(model, model, prompt, 12)
    assert generate(model, torch.compile(model, fullgraph=True), prompt, 12) == expected

    # load_ needs no cache, and says that it left the saved one out.
    with tempfile.TemporaryDirectory() as folder:
        qsubclass.save(model, file := Path(folder, "decoder.safetensors"))
        with torch.device("meta"):
            loaded = Decoder()
        qsubclass.load_(loaded, file)
    loaded.setup_caches(256).eval()

    program = torch.export.export(loaded, (prompt[:, :1], torch.tensor([0])))
    assert generate(loaded, program.module(), prompt, 12) == expected
    print("eager, compiled, reloaded and exported all say", expected)


if __name__ == "__main__":
    main()
