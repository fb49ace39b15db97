"""`compile_`'s path for a GPU, against the same model's uncompiled `generate`.

On a CPU, `Replay` takes the place of a CUDA graph, and blocks are compiled only where a test says.
"""

import warnings
from types import SimpleNamespace

import families
import pytest
import torch
import transformers as hf
from families import DECODER, padded, sentences
from reference import DEVICES
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from qsubclass import (
    AffineQuantizedTensor,
    FallbackWarning,
    MarlinLayout,
    compile_,
    int4_weight_only,
    quantize_,
)
from qsubclass.generation import generate as entry
from qsubclass.generation import graphs, static
from qsubclass.generation.calls import entries, is_cache

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
LIVELY = {"initializer_range": 0.2}
COMPILE, aten = torch.compile, torch.ops.aten


class Replay(TorchDispatchMode):
    """Like a graph, it repeats ops on the memory that they first had, and runs no other Python."""

    def __init__(self, run, device):
        super().__init__()
        self.calls = []
        with self:
            self.result = run()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if AffineQuantizedTensor in types:
            return NotImplemented
        assert op not in (aten._local_scalar_dense.default, aten.nonzero.default), "reads the GPU"
        result = op(*args, **kwargs or {})
        call = args, kwargs or {}, result
        self.calls.append((op, *pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, call)))
        return result

    def __call__(self):
        for op, args, kwargs, result in self.calls:
            again = op(*args, **kwargs)
            for old, new in zip(*map(pytree.tree_leaves, (result, again)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        return self.result


@pytest.fixture(params=DEVICES)
def gpu(request, monkeypatch):
    """`device`, and `captures`, which grows by one for each graph."""
    captures, capture = [], graphs.capture
    if request.param == "cpu":
        capture = Replay
        monkeypatch.setattr(entry, "_is_on_gpu", lambda model: True)
        monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(graphs, "capture", lambda *args: captures.append(1) or capture(*args))
    monkeypatch.setattr(graphs, "_LEAST_ROOM", 16)
    return SimpleNamespace(device=request.param, captures=captures)


def prepared(model, gpu):
    quantize_(model.to(gpu.device), int4_weight_only(32))
    compile_(model)
    return model


def llama(gpu, **changes):
    return prepared(families.llama(**LIVELY, **changes), gpu)


def generate(model, inputs, compiled, new=6, **options):
    options = {"max_new_tokens": new, "min_new_tokens": new, "do_sample": False} | options
    options |= {"return_dict_in_generate": True, "output_logits": True}
    options |= {name: value.to(model.device) for name, value in inputs.items()}
    torch.manual_seed(1)
    return model.generate(**options) if compiled else type(model).generate(model, **options)


def assert_as_uncompiled(model, inputs=None, warning=None, **options):
    inputs = inputs or padded(sentences(6))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = generate(model, inputs, True, **options)
    said = [str(one.message) for one in caught if one.category is FallbackWarning]
    assert len(said) == bool(warning) and all(warning in text for text in said), said
    theirs = generate(model, inputs, False, **options)
    assert_same(ours, theirs)
    return ours, theirs


def assert_same(ours, theirs):
    torch.testing.assert_close(ours.logits, theirs.logits, atol=2e-4, rtol=1e-4)
    assert torch.equal(ours.sequences, theirs.sequences)


def gemma():
    kinds = ["sliding_attention", "full_attention"]
    config = hf.Gemma3TextConfig(
        **DECODER, **LIVELY, head_dim=16, sliding_window=5, layer_types=kinds
    )
    return hf.Gemma3ForCausalLM(config).eval()


def eager_llama():
    return families.llama(**LIVELY, attn_implementation="eager")


@pytest.mark.cuda
def test_only_the_stopping_check_waits_for_the_gpu():
    model, inputs = llama(SimpleNamespace(device="cuda")), padded(sentences(6))

    def waits(new):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            generate(model, inputs, True, new, min_new_tokens=0, eos_token_id=None)
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing" in str(one.message) for one in caught)

    generate(model, inputs, True)
    assert waits(30) - waits(10) == 20


@pytest.mark.parametrize("family", [eager_llama, gemma, families.gpt2])
def test_left_padded_batches_outgrow_the_cache(gpu, family):
    model = prepared(family(), gpu)
    assert_as_uncompiled(model, padded(sentences(3, 11, 7), "left"), new=12)
    assert len(gpu.captures) == 2
    assert_as_uncompiled(model, padded(sentences(4, 1, 2), "left"))
    assert len(gpu.captures) == 2
    assert_as_uncompiled(model, {"input_ids": sentences(5)[0][None]})
    assert len(gpu.captures) == 3


def lfm2():
    config = hf.Lfm2Config(**DECODER, **LIVELY, layer_types=["conv", "full_attention"])
    return hf.Lfm2ForCausalLM(config).eval()


def qwen3_5():
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "head_dim": 16}
    sizes = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    kinds = ["linear_attention", "full_attention"]
    config = hf.Qwen3_5TextConfig(**DECODER, **LIVELY, **heads, **sizes, layer_types=kinds)
    return hf.Qwen3_5ForCausalLM(config).eval()


@pytest.mark.parametrize("family", [lfm2, qwen3_5])
def test_convolutions_and_recurrent_states_are_in_the_graph(gpu, family):
    model = prepared(family(), gpu)
    for lengths in ((3, 11, 7), (4, 1, 2)):
        outputs = assert_as_uncompiled(model, padded(sentences(*lengths), "left"), new=12)
        caches = (next(filter(is_cache, output.values())) for output in outputs)
        states = [entries(cache.layers, ()).values() for cache in caches]
        tensors = [list(filter(torch.is_tensor, state)) for state in states]
        torch.testing.assert_close(*tensors, atol=2e-4, rtol=1e-4)
    assert len(gpu.captures) == 2


def test_a_window_that_only_the_cache_knows(gpu):
    assert_as_uncompiled(llama(gpu, sliding_window=4), padded(sentences(3)), new=8)
    assert gpu.captures


def test_a_step_that_differs_from_the_models_own_is_retired(gpu, monkeypatch):
    monkeypatch.setattr(
        static._Layer, "update", lambda layer, *_, **__: (layer.keys, -layer.values)
    )
    assert_as_uncompiled(llama(gpu), warning="gives other results")


def test_a_quantized_table_is_captured_too(gpu):
    model = families.llama(**LIVELY).to(gpu.device)
    config = int4_weight_only(32, layout=MarlinLayout() if gpu.device == "cuda" else None)
    quantize_(model, {"model.embed_tokens": config, "lm_head": config, "*": config})
    assert "model.embed_tokens.weight" in families.quantized(model)
    compile_(model)
    assert_as_uncompiled(model)


def test_sampling_processors_and_streamers(gpu):
    model, seen = llama(gpu), []
    streamer = SimpleNamespace(put=lambda tokens: seen.append(tokens), end=lambda: None)
    options = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.3, "streamer": streamer}
    ours, _ = assert_as_uncompiled(model, **options)
    assert torch.cat(seen[1:7]).tolist() == ours.sequences[0, 6:].tolist()
    assert all(tokens.is_cpu for tokens in seen)
    with torch.inference_mode():
        assert_as_uncompiled(model, do_sample=True, num_return_sequences=2)
    assert_as_uncompiled(model, do_sample=True, num_return_sequences=2)


def test_rows_end_at_different_times(gpu):
    model, inputs = llama(gpu), padded(sentences(4, 6), "left")
    tokens = generate(model, inputs, False).sequences
    ends = [int(tokens[0, 7]), int(tokens[1, 9])]
    ours, _ = assert_as_uncompiled(model, inputs, min_new_tokens=0, eos_token_id=ends)
    assert ours.sequences.shape[1] <= 10


@pytest.mark.parametrize("family", [eager_llama, gemma])
def test_a_cache_is_kept_across_turns(gpu, family):
    model, turns, results = prepared(family(), gpu), sentences(7, 3), []
    for compiled in (True, False):
        cache, ids = hf.DynamicCache(config=model.config), torch.zeros(1, 0, dtype=torch.long)
        for turn in turns:
            ids = torch.cat([ids.cpu(), turn[None]], 1)
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            output = generate(model, inputs, compiled, past_key_values=cache)
            ids = output.sequences
        results.append((output, [(layer.keys, layer.values) for layer in cache.layers]))
    assert_same(results[0][0], results[1][0])
    torch.testing.assert_close(results[0][1], results[1][1], atol=2e-4, rtol=1e-4)


@torch.no_grad()
def test_a_graph_is_never_stale(gpu):
    model, other = llama(gpu), llama(gpu)
    block = model.model.layers[1]
    changes = [
        (lambda: None, 1),
        (lambda: model.load_state_dict(other.state_dict()), 1),
        (lambda: setattr(block.mlp, "up_proj", other.model.layers[0].mlp.up_proj), 2),
        (lambda: setattr(model.model.norm.weight, "data", model.model.norm.weight * 2), 3),
        (lambda: setattr(block.self_attn, "scaling", 2.0), 4),
    ]
    for change, captures in changes:
        change()
        assert_as_uncompiled(model, new=3)
        assert len(gpu.captures) == captures


def test_alike_blocks_share_one_compilation(gpu, monkeypatch):
    compiled = []

    def counting(graph, inputs):
        compiled.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda f, **_: COMPILE(f, backend=counting))
    monkeypatch.setattr(graphs, "capture", lambda run, device: run)
    assert_as_uncompiled(llama(gpu, num_hidden_layers=3))
    assert len(compiled) == 1


def test_what_has_no_graph_warns_once(gpu, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    model = llama(gpu)
    assert_as_uncompiled(model, warning="assisted generation", prompt_lookup_num_tokens=2)
    embeddings = torch.randn(1, 4, 32)
    assert_as_uncompiled(model, {"inputs_embeds": embeddings}, warning="other than tokens")
    model.lm_head.register_forward_hook(lambda *_: None)
    assert_as_uncompiled(model, warning="forward hooks")
    assert not gpu.captures


def test_a_failure_halfway_loses_nothing(gpu, monkeypatch):
    capture = graphs.capture

    def only_once(*args):
        if gpu.captures:
            raise torch.OutOfMemoryError("no room")
        return capture(*args)

    monkeypatch.setattr(graphs, "capture", only_once)
    assert_as_uncompiled(llama(gpu), padded(sentences(12, 9), "left"), "no room", new=9)


def test_an_interrupted_call_keeps_its_cache_and_its_graph(gpu):
    def interrupt(ids, scores):
        if ids.shape[1] == 9:
            raise KeyboardInterrupt
        return scores

    model, cache = llama(gpu), hf.DynamicCache()
    with pytest.raises(KeyboardInterrupt):
        generate(
            model, padded(sentences(6)), True, past_key_values=cache, logits_processor=[interrupt]
        )
    assert cache.get_seq_length() == 9
    assert_as_uncompiled(model)
    assert len(gpu.captures) == 1


def test_experts_and_adapters(gpu):
    from peft import LoraConfig

    model = llama(gpu)
    model.add_adapter(LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    assert_as_uncompiled(model.eval())
    model.disable_adapters()
    assert_as_uncompiled(model)
    if gpu.device == "cuda":  # on a CPU, experts read their offsets
        assert_as_uncompiled(prepared(families.qwen3_moe(), gpu))


def test_capacities():
    lengths = [1, 255, 256, 1000, 4095, 4096, 9000]
    assert list(map(graphs.capacity_for, lengths)) == [256, 256, 512, 1024, 4096, 8192, 12288]


@pytest.mark.cuda
def test_a_step_that_reads_the_gpu_is_not_captured():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = llama(SimpleNamespace(device="cuda"), rope_parameters=rope)
    assert_as_uncompiled(model, warning="launched from Python", do_sample=True)


def test_a_graph_whose_first_replay_is_wrong_is_retired(gpu, monkeypatch):
    monkeypatch.setattr(graphs, "capture", lambda run, device: lambda: run().roll(1, -1))
    assert_as_uncompiled(llama(gpu), warning="A CUDA graph gave wrong results")
