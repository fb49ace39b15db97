"""`compile_` on a text encoder. The reference is a copy, which is not compiled."""

import copy
import threading

import pytest
import torch
import transformers as hf
from families import LAYERS, TEXT, llama, padded, sentences, vit
from reference import assert_near

from qsubclass import FallbackWarning, compile_, dequantize_, gptq_int4, int4_weight_only, quantize_
from qsubclass.generation import encoders, packages, running
from qsubclass.kernels import cpu

pytestmark = [pytest.mark.compiles, pytest.mark.filterwarnings("error:compile_ does not cover")]
SIZES = {**TEXT, **LAYERS, "num_attention_heads": 2, "initializer_range": 0.2}


@pytest.fixture
def served(monkeypatch):
    """Counts the calls of blocks that a package has taken."""
    usual, calls = running.Compiled.__call__, []

    def counted(self, args, kwargs):
        result = usual(self, args, kwargs)
        calls.extend([1] * (result is not NotImplemented))
        return result

    monkeypatch.setattr(running.Compiled, "__call__", counted)
    return calls


def compiled(kind="bert", **changes):
    model = hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **SIZES | changes)).eval()
    quantize_(model, int4_weight_only(32))
    compile_(model)
    return model


@torch.no_grad()
def check(model, *lengths):
    batch = padded(sentences(*lengths))
    real = batch["attention_mask"].bool()
    assert_near(model.forward(**batch)[0][real], copy.deepcopy(model)(**batch)[0][real], 1e-4)


def test_one_package_serves_any_batch_and_length(served):
    model, before = compiled(), len(packages._loaded)
    check(model, 3)
    for lengths in [(1,), (9,), (5, 5), (40, 2, 17)]:
        served.clear()
        check(model, *lengths)
        assert len(served) == 2
    assert len(packages._loaded) <= before + 1


@pytest.mark.parametrize("kind", ["bert", "mpnet", "distilbert", "modernbert"])
def test_without_a_compiler_the_same_graph_runs_from_python(kind, served, monkeypatch):
    model = compiled(kind, **({"local_attention": 4} if kind == "modernbert" else {}))
    assert cpu.load()
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.warns(FallbackWarning, match="op by op"):
        check(model, 7, 3)
    served.clear()
    check(model, 12, 20)
    assert len(served) == 2
    check(model, 2)
    check(model, 30)


def test_every_change_to_the_model_is_seen(monkeypatch):
    model = compiled()
    layer = model.encoder.layer[1]
    check(model, 6)
    layer.output.LayerNorm.weight.data = torch.randn(32)
    check(model, 6)
    with torch.no_grad():
        model.load_state_dict(compiled().state_dict())
    check(model, 6)
    with pytest.warns(FallbackWarning, match="forward hooks"):
        layer.output.register_forward_hook(lambda module, args, result: -result)
        check(model, 6)
    monkeypatch.setenv("CXX", "no-such-compiler")  # which spares the test two compiles
    with pytest.warns(FallbackWarning):
        model.encoder.layer[0].output.LayerNorm.eps = 1.0
        check(model, 6)
        dequantize_(model)
        check(model, 6)


def test_whatever_must_see_the_blocks_gets_their_own_code(served):
    model, batch = compiled(), padded(sentences(5, 3))
    check(model, 4)
    served.clear()
    with torch.no_grad():
        assert len(model(**batch, output_hidden_states=True).hidden_states) == 3
        assert torch.export.export(model, (), batch).module()(**batch)[0].shape == (2, 5, 32)
    model(**batch)[0].square().sum().backward()
    assert model.embeddings.LayerNorm.weight.grad.any() and not served
    dequantize_(model)
    assert all(one.tokens for one in quantize_(model, gptq_int4(32), calibration=[batch]).layers)


def test_many_texts_go_through_a_block_in_pieces(monkeypatch, served):
    monkeypatch.setattr(packages, "can_build", lambda: False)
    monkeypatch.setattr(running, "_PIECE_TOKENS", 16)
    check(compiled(), 9, 3, 12, 7, 5, 11, 2)
    assert served


def test_threads_may_call_at_once():
    model, done = compiled(), []
    check(model, 4)

    def work(length):
        for _ in range(10):
            check(model, length, 2)
        done.append(length)

    threads = [threading.Thread(target=work, args=(length,)) for length in (3, 9, 14)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert len(done) == 3


def test_other_models_are_left_to_torch_compile():
    assert not any(map(encoders.find, (llama().model, vit(), torch.nn.Linear(2, 2))))
