import collections

import families
import pytest
import torch
from families import assert_equal_weights

import qsubclass
from qsubclass import gptq_int4, int4_weight_only, int8_weight_only, quantize_, quantize_pretrained
from qsubclass.calibration.offload import _SpillFile
from qsubclass.diagnostics import parse_size
from qsubclass.pipeline import memory
from qsubclass.pipeline.plan import make_plan
from qsubclass.storage.reading import TensorFiles


def batches_for(model):
    return [families.batch_for(model, *lengths) for lengths in [(12, 7), (12, 12), (20,)]]


@pytest.mark.parametrize("family", [families.llama, families.gpt2, families.t5, families.mixtral])
def test_streaming_gives_the_codes_of_the_loaded_model(family, tmp_path):
    model = family()
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    batches = batches_for(model)
    streamed, report = quantize_pretrained(tmp_path, gptq_int4(32), calibration=batches)
    expected = quantize_(model, gptq_int4(32), calibration=batches)
    assert (report.layers, report.float_bytes) == (expected.layers, expected.float_bytes)
    assert_equal_weights(streamed, model)
    torch.testing.assert_close(streamed(**batches[0]).logits, model(**batches[0]).logits)


def test_a_streamed_model_takes_a_dtype_and_a_tied_head_and_can_be_saved(tmp_path):
    model = families.llama(tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "float")
    config = {"lm_head": int8_weight_only(), "*": int4_weight_only(32)}
    streamed, _ = quantize_pretrained(tmp_path / "float", config, dtype=torch.bfloat16)
    quantize_(model.bfloat16(), config)
    assert streamed.lm_head.weight is streamed.model.embed_tokens.weight
    streamed.save_pretrained(tmp_path / "saved")
    assert_equal_weights(qsubclass.from_pretrained(tmp_path / "saved"), model)


def test_each_weight_is_read_once_and_let_go(tmp_path, monkeypatch):
    model = families.llama(num_hidden_layers=4)
    model.save_pretrained(tmp_path)
    read, reads, alive, counts = TensorFiles.read, collections.Counter(), [], []

    def spy(files, name):
        tensor = read(files, name)
        if "_proj" in name:
            reads[name] += 1
            alive.append(torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage()))
            counts.append(sum(not storage.expired() for storage in alive))
        return tensor

    monkeypatch.setattr(TensorFiles, "read", spy)
    quantize_pretrained(tmp_path, gptq_int4(), calibration=batches_for(model))
    assert list(reads.values()) == [1] * 28
    assert max(counts) == 2


def test_streaming_refuses_what_it_cannot_do(tmp_path):
    model = families.llama()
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.inf
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="pass calibration="):
        quantize_pretrained(tmp_path, gptq_int4())
    with pytest.raises(MemoryError, match=r"needs about .* may use 1\.0 MiB"):
        quantize_pretrained(tmp_path, gptq_int4(), calibration=batches_for(model), memory="1MiB")
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj.* is not finite"):
        quantize_pretrained(tmp_path, int4_weight_only())


def tight_budget(model):
    targets = make_plan(model, gptq_int4(), None).tasks
    return memory.estimate(model, targets, 0, True).least + 10_000


@pytest.mark.parametrize("family", [families.llama, families.qwen3_moe])
def test_activations_past_the_budget_spill_and_change_nothing(family, monkeypatch):
    model, spilled = family(), []
    batches, twin = batches_for(model), family()
    twin.load_state_dict(model.state_dict())
    quantize_(twin, gptq_int4(), calibration=batches, memory="1TB")
    write = _SpillFile.write
    monkeypatch.setattr(_SpillFile, "write", lambda *a: spilled.append(1) or write(*a))
    quantize_(model, gptq_int4(), calibration=batches, memory=tight_budget(model))
    assert spilled
    assert_equal_weights(model, twin)


def test_too_little_disk_is_refused_before_any_work(tmp_path, monkeypatch):
    model = families.llama()
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    usage = collections.namedtuple("Usage", "free")(1000)
    monkeypatch.setattr("shutil.disk_usage", lambda path: usage)
    with pytest.raises(OSError, match=r"of disk in .* name a work_dir on a larger disk"):
        quantize_(model, gptq_int4(), calibration=batches_for(model), work_dir=tmp_path / "new")


@pytest.mark.parametrize(("text", "size"), [(2048, 2048), ("1.5 GiB", 3 << 29), ("2gb", 2 * 10**9)])
def test_sizes(text, size):
    assert parse_size(text) == size
    with pytest.raises(ValueError, match="memory must be"):
        parse_size(f"-{text}")
