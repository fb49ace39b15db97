"""After `compile_`, `generate` returns, leaves and raises what it did before, and costs no more."""

import copy
import gc
import threading
import warnings
import weakref

import families
import pytest
import torch
import transformers as hf
from families import padded, sentences
from torch import nn

from qsubclass import FallbackWarning, compile_, int4_weight_only, quantize_
from qsubclass.generation import ahead, cache, draft, packages, running
from qsubclass.generation.calls import is_cache

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
OPTIONS = {"max_new_tokens": 8, "min_new_tokens": 8, "return_dict_in_generate": True}


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    """Each run of a block's traced graph, which stands in for its package."""
    runs, graphs = [], {}

    def load(description, build):
        if description not in graphs:
            build(description)
        graph, _, condition = graphs[description]
        return packages.Package(
            lambda xs: runs.append([x.shape for x in xs]) or graph(*xs), condition
        )

    monkeypatch.setattr(packages, "load_package", load)
    monkeypatch.setattr(ahead, "build", lambda *a: graphs.update({a[2]: ahead.trace(*a[:2])}))
    return runs


def llama(cls=None, **changes):
    model = families.llama(initializer_range=0.2, **changes)
    model.__class__ = cls or type(model)
    quantize_(model, int4_weight_only(32))
    compile_(model)
    return model


def both(model, inputs=None, **options):
    """The compiled output, once it has matched the model's own."""
    inputs, outputs = inputs or padded(sentences(6)), []
    for generate in (type(model).generate.__get__(model), model.generate):
        torch.manual_seed(1)
        outputs.append(generate(**inputs, **OPTIONS | options, output_logits=True))
    torch.testing.assert_close(outputs[1].logits, outputs[0].logits, atol=2e-4, rtol=1e-4)
    assert torch.equal(outputs[1].sequences, outputs[0].sequences)
    return outputs[1]


def cache_of(output):
    return next(value for value in output.values() if isinstance(value, hf.Cache))


@pytest.mark.filterwarnings("error::qsubclass.FallbackWarning")
@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({"sliding_window": 4}, {}),
        ({"sliding_window": 9}, {"prompt_lookup_num_tokens": 2}),
        ({"is_causal": False}, {}),
        ({"vocab_size": 5000}, {"do_sample": True, "top_k": 50, "top_p": 0.9}),
        ({}, {"num_beams": 3}),
        ({}, {"stopping_criteria": [lambda ids, *_, **__: torch.tensor([int(ids.shape[1] > 9)])]}),
    ],
    ids=lambda settings: "-".join(settings),
)
def test_calls_that_stay_fast(changes, options, runs):
    model = llama(**changes)
    both(model, **options)
    runs.clear()
    both(model, **options)
    assert len(runs) >= 6


@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_virtual_tokens(kind):
    peft, inputs = pytest.importorskip("peft"), padded(sentences(6))
    config = getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model = peft.get_peft_model(base := llama(), config).eval()
    with model.disable_adapter():
        model.generate(**inputs, max_new_tokens=2)
    ours = model.generate(**inputs, **OPTIONS).sequences
    vars(base).pop("generate")
    assert torch.equal(ours, model.generate(**inputs, **OPTIONS).sequences)


def test_the_model_keeps_what_it_stores_and_its_own_ways():
    class Own(hf.LlamaForCausalLM):
        def _sample(self, *args, **kwargs):
            self.model.sampled = True
            return super()._sample(*args, **kwargs)

    model, ids = llama(Own), sentences(4)[0][None]
    model.generate(ids, max_new_tokens=2)
    assert model.model.sampled
    model.generate = lambda ids: "a checkpoint's own"
    compile_(model)
    compile_(model)
    assert model.generate(ids) == "a checkpoint's own"


def test_later_hooks_and_patches_are_seen(monkeypatch):
    model = llama()
    both(model)
    mlp = type(model.model.layers[0].mlp)
    with pytest.warns(FallbackWarning, match="hooks on every module"):
        negate = lambda module, _, y: -y if isinstance(module, mlp) else y  # noqa: E731
        with nn.modules.module.register_module_forward_hook(negate):
            both(model)
    hook = model.model.layers[1].mlp.register_forward_hook(negate)
    with pytest.warns(FallbackWarning, match=r"'model\.layers\.1' .* forward hooks"), hook:
        both(model)
    monkeypatch.setattr(f"{mlp.__module__}.rotate_half", lambda x: x)
    both(model)
    monkeypatch.setattr(mlp, "forward", lambda self, x: x)
    with pytest.warns(FallbackWarning, match="replaced forward of LlamaMLP"):
        both(model)


def test_a_branch_on_the_length_is_followed(runs):
    class Attention(type(llama().model.layers[0].self_attn)):
        def forward(self, *args, attention_mask, **kwargs):
            y, weights = super().forward(*args, attention_mask=attention_mask, **kwargs)
            length = 0 if attention_mask is None else attention_mask.shape[-1]
            return -y if length % 5 == 4 else y, weights

    model = llama()
    for block in model.model.layers:
        block.self_attn.__class__ = Attention
    both(model, inputs := padded(sentences(3, 6), "left"))
    runs.clear()
    both(model, inputs)
    assert 0 < len(runs) < 16


def with_attention(model, forward):
    usual = type(model.model.layers[0].self_attn)
    changed = type("Attention", (usual,), {"forward": forward})
    for block in model.model.layers:
        block.self_attn.__class__ = changed
    return usual


def test_a_package_for_long_contexts_alone_is_checked_before_it_is_used(runs):
    def forward(self, *args, attention_mask, **kwargs):
        y, weights = usual.forward(self, *args, attention_mask=attention_mask, **kwargs)
        is_long = attention_mask is not None and attention_mask.shape[-1] > 40
        return -y if is_long and torch.compiler.is_compiling() else y, weights

    usual = with_attention(model := llama(max_position_embeddings=256), forward)
    with pytest.warns(FallbackWarning, match="gives other results"):
        both(model, padded(sentences(45, 50), "left"))


@pytest.mark.filterwarnings("error::qsubclass.FallbackWarning")
@pytest.mark.parametrize("window", [None, 14])
@pytest.mark.parametrize("whose", ["own", "first"])
def test_a_block_may_ask_a_layer_for_its_length(runs, whose, window):
    def forward(self, *args, **kwargs):
        cache, index = next(filter(is_cache, kwargs.values())), self.layer_idx * (whose == "own")
        length, offset = cache.get_mask_sizes(1, index)
        y, weights = usual.forward(self, *args, **kwargs)
        return y * torch.full((), length + 3 * offset + cache.get_seq_length(index)).cos(), weights

    model = hf.MistralForCausalLM(hf.MistralConfig(**families.DECODER, sliding_window=window))
    quantize_(model.eval(), int4_weight_only(32))
    compile_(model)
    usual = with_attention(model, forward)
    both(model, inputs := padded(sentences(10)))
    runs.clear()
    both(model, inputs)
    assert len(runs) >= 7 * len(model.model.layers)


@pytest.mark.filterwarnings("error::qsubclass.FallbackWarning")
def test_shared_keys_stay_fast_past_their_window(runs):
    sizes = {"head_dim": 16, "global_head_dim": 16, "hidden_size_per_layer_input": 8}
    kinds = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
    shapes = families.DECODER | {"num_hidden_layers": 4, "vocab_size_per_layer_input": 96}
    model = hf.Gemma4ForCausalLM(hf.Gemma4TextConfig(**shapes, **sizes, **kinds, sliding_window=20))
    quantize_(model.eval(), int4_weight_only(32))
    compile_(model)
    both(model)
    runs.clear()
    both(model, padded(sentences(18)))
    assert len(runs) >= 4 * 7


def test_inference_mode_then_a_turn_outside_it(runs):
    model = llama()
    with torch.inference_mode():
        first = both(model)
    ids = torch.cat([first.sequences, sentences(2)[0][None]], 1)
    second = model.generate(**padded(ids), past_key_values=cache_of(first), **OPTIONS)
    assert runs and torch.equal(second.sequences, both(model, padded(ids)).sequences)


@pytest.mark.parametrize("changes", [{}, {"sliding_window": 12}], ids=str)
def test_the_buffers_fill_up_again_and_again(changes, monkeypatch):
    monkeypatch.setattr(cache, "_LEAST_ROOM", 3)
    both(llama(num_hidden_layers=3, **changes), max_new_tokens=40, min_new_tokens=40)


def test_hidden_states_are_returned():
    model = llama()
    with pytest.warns(FallbackWarning, match="output_hidden_states"):
        assert len(both(model, output_hidden_states=True).hidden_states[-1]) == 3
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        both(model)


@pytest.mark.parametrize("other", [{"num_key_value_heads": 1}, {"head_dim": 4}], ids=str)
def test_another_models_cache_raises(other):
    theirs = both(llama(**other))
    with pytest.raises(RuntimeError, match="must match"):
        llama().generate(theirs.sequences, past_key_values=cache_of(theirs), max_new_tokens=2)


def test_what_transformers_refuses_is_refused():
    with pytest.raises(ValueError, match="trust_remote_code"):
        llama().generate(sentences(4)[0][None], force_words_ids=[[7, 8]], max_new_tokens=2)


@pytest.mark.parametrize("changes", [{}, {"sliding_window": 5}], ids=str)
def test_the_cache_is_left_as_the_model_leaves_it(changes):
    model, inputs = llama(**changes), padded(sentences(6))
    ours = cache_of(model.generate(**inputs, **OPTIONS))
    theirs = cache_of(type(model).generate(model, **inputs, **OPTIONS))
    for a, b in zip(ours.layers, theirs.layers, strict=True):
        assert type(a) is type(b) and vars(a).keys() == vars(b).keys()
        assert a.get_seq_length() == b.get_seq_length()
        torch.testing.assert_close((a.keys, a.values), (b.keys, b.values), atol=1e-4, rtol=1e-4)


def test_a_kept_tensor_is_never_written():
    model = llama()
    output = both(model)
    kept = cache_of(output).layers[0].keys
    before = kept.clone()
    cache_of(output).crop(-4)
    ids = torch.cat([output.sequences[:, :9], sentences(2)[0][None]], 1)
    model.generate(**padded(ids), past_key_values=cache_of(output), max_new_tokens=4)
    assert torch.equal(kept, before)


def test_a_package_that_differs_from_its_block_is_retired(monkeypatch):
    usual = packages.load_package

    def wrong(*args):
        run = usual(*args).run
        return packages.Package(lambda inputs: [2 * y for y in run(inputs)])

    monkeypatch.setattr(packages, "load_package", wrong)
    with pytest.warns(FallbackWarning, match="gives other results"):
        both(llama())


def test_a_compiler_that_fails_costs_a_warning(monkeypatch):
    monkeypatch.setattr(ahead, "build", lambda *_: 1 / 0)
    with pytest.warns(FallbackWarning, match="division by zero") as caught:
        both(llama())
    assert [one.category for one in caught].count(FallbackWarning) == 1


def test_another_librarys_weights_stay_out_of_a_package():
    ao = pytest.importorskip("torchao.quantization")
    model = families.llama(initializer_range=0.2)
    quantize_(model, {"*.1.mlp": ao.Int8WeightOnlyConfig(), "*": int4_weight_only(32)})
    compile_(model)
    with pytest.warns(FallbackWarning, match=r"layers\.1.* its mlp\.gate_proj\.weight is a"):
        both(model)


@pytest.mark.parametrize("in_place", [False, True])
def test_work_between_blocks_is_not_skipped(in_place):
    model, inputs = llama(num_hidden_layers=3), padded(sentences(6))
    both(model, inputs)  # so the plan expects each block to take the last one's result

    class Steering(nn.ModuleList):
        def __getitem__(self, _):
            shifted = torch.Tensor.add_ if in_place else torch.add
            return [lambda x, block=block, **k: block(shifted(x, 0.5), **k) for block in self]

    model.model.layers.__class__ = Steering
    both(model, inputs)


def test_the_cache_is_freed_when_the_call_returns():
    model = llama()
    both(model)
    gc.disable()
    try:
        output = model.generate(**padded(sentences(6)), **OPTIONS)
        memory = weakref.ref(cache_of(output).layers[0].keys.untyped_storage())
        del output
        assert memory() is None
    finally:
        gc.enable()


def test_a_long_prompt_gets_no_mask_and_a_window_stays_small(runs, monkeypatch):
    monkeypatch.setattr(running, "_LONGEST_PROMPT", 50)
    model = llama(sliding_window=16)
    both(model)
    runs.clear()
    both(model, padded(sentences(300)), max_new_tokens=60, min_new_tokens=60)
    assert len(runs) == 2 * 59 and max(shapes[1][2] for shapes in runs) <= 32


def test_other_threads_generate_during_a_compile(monkeypatch):
    other, inputs, results = families.llama(), padded(sentences(6)), []
    usual = ahead._as_function

    def meanwhile(*args):
        thread = threading.Thread(
            target=lambda: results.append(other.generate(**inputs, **OPTIONS))
        )
        thread.start()
        thread.join()
        return usual(*args)

    monkeypatch.setattr(ahead, "_as_function", meanwhile)
    both(llama())
    assert torch.equal(results[0].sequences, other.generate(**inputs, **OPTIONS).sequences)


@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "top_k": 20}], ids=str)
@pytest.mark.parametrize("noise", [0, 0.3, 5])
def test_a_draft_changes_no_token(sampling, noise, monkeypatch):
    model, inputs, outcomes = llama(), padded(sentences(6)), []
    small = copy.deepcopy(model)
    small.lm_head.weight.data += noise * 0.2 * torch.randn_like(small.lm_head.weight)
    usual = draft.Draft.learn
    monkeypatch.setattr(draft.Draft, "_price", lambda *_, **__: 0.0)  # whatever the host's speed
    monkeypatch.setattr(draft.Draft, "learn", lambda *a: outcomes.append(a[1:]) or usual(*a))
    options = sampling | {"max_new_tokens": 30, "min_new_tokens": 30, "repetition_penalty": 1.1}
    expected = both(model, inputs, **options)
    torch.manual_seed(1)
    ours = model.generate(**inputs, **OPTIONS | options, assistant_model=small)
    assert torch.equal(ours.sequences, expected.sequences)
    assert cache_of(ours).get_seq_length() == cache_of(expected).get_seq_length()
    guessed, right = map(sum, zip(*outcomes, strict=True))
    assert guessed > 0 and (right > 10 if noise == 0 else right < guessed)


def test_a_growing_layer_follows_transformers_own():
    for make in (hf.DynamicLayer, lambda: hf.cache_utils.DynamicSlidingWindowLayer(7)):
        ours, theirs = make(), make()
        assert cache.grow(ours, None)
        for count in (3, 1, 300, 1, 1, 2):
            states = torch.randn(2, 2, 2, count, 4).unbind()
            torch.testing.assert_close(ours.update(*states), theirs.update(*states), rtol=0, atol=0)
            if count == 1:
                ours.reorder_cache(order := torch.tensor([1, 1])), theirs.reorder_cache(order)
            assert ours.get_mask_sizes(1) == theirs.get_mask_sizes(1)


def test_a_grouped_convolution_is_traced_as_products():
    for groups, channels in ((2, 6), (4, 4), (4, 8)):
        call = torch.randn(3, 4, 7), torch.randn(channels, 4 // groups, 3), torch.randn(channels)
        with ahead.FusedCalls({}):
            ours = torch.nn.functional.conv1d(*call, 1, 2, 1, groups)
        torch.testing.assert_close(ours, torch.nn.functional.conv1d(*call, 1, 2, 1, groups))
