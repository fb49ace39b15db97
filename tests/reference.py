"""Random quantized weights with their true values, computed without the library."""

import pytest
import torch

from qsubclass import AffineQuantizedTensor

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}


def random_codes(n, k, bits=4, group_size=64, symmetric=True, act_order=False):
    """Arguments for `from_codes`, and the float64 matrix that they stand for."""
    g_idx = torch.arange(k) // (k if group_size == -1 else group_size)
    shape = (n, int(g_idx[-1]) + 1)
    codes = torch.randint(2**bits, (n, k), dtype=torch.uint8)
    scales = ((torch.rand(shape) + 0.5) * torch.randn(shape).sign() / 2**bits).bfloat16().float()
    zeros = torch.full(shape, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, shape)
    zeros[0, 0] = 2 ** (bits - 1) if symmetric else 0
    if act_order:
        g_idx = g_idx[torch.randperm(k)]
    dense = (codes.double() - zeros[:, g_idx]) * scales.double()[:, g_idx]
    return (codes, scales, zeros, g_idx), dense


def random_weight(n, k, bits=4, group_size=64, symmetric=True, act_order=False, **how):
    """A quantized [n, k] weight, and its true values in float64."""
    arguments, dense = random_codes(n, k, bits, group_size, symmetric, act_order)
    device = how.pop("device", "cpu")
    how.setdefault("dtype", torch.float32)
    weight = AffineQuantizedTensor.from_codes(*arguments, bits=bits, group_size=group_size, **how)
    return weight.to(device), dense.to(device)


def linear_with(weight, bias=True):
    layer = torch.nn.Linear(*weight.shape[::-1], bias, dtype=weight.dtype, device=weight.device)
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    return layer


def assert_near(actual, expected, tolerance=None):
    assert type(actual) is torch.Tensor
    assert actual.shape == expected.shape
    error = (actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)
    assert error < (tolerance or TOLERANCE[actual.dtype])


def tiny_llama(layers=2, **changes):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 160, "vocab_size": 128}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=layers, **(sizes | heads | changes))
    return transformers.LlamaForCausalLM(config).eval()


def byte_tokenizer(**options):
    """A real transformers tokenizer with one token a byte, made without a download."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    vocabulary = {byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **options)
