import errno
import multiprocessing
import os
import signal

import jobs
import pytest
import torch

from qsubclass import gptq, gptq_int4, quantize_
from qsubclass.methods.base import Config
from qsubclass.storage import writing


def run(folder, model=None, config=None, batches=None):
    model = model or jobs.Mixture()
    config, batches = config or gptq_int4(), batches or jobs.batches()
    report = quantize_(model, config, calibration=batches, work_dir=folder)
    return jobs.weights(model), report.layers


def assert_resumes(folder, saved, monkeypatch):
    """The run gives what an unbroken one does, and solves only what is missing."""
    solve, calls = Config.solve, []
    monkeypatch.setattr(Config, "solve", lambda *args: calls.append(1) or solve(*args))
    expected, total = run(None), len(calls)
    actual = run(folder)
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=0)
    assert actual[1] == expected[1]
    assert len(calls) - total == total - saved


def die_while_saving(folder, number):
    write = writing.write_tensors

    def write_half(file, *args):
        write(file, *args)
        if file.name == f"solved-{number:06}.safetensors":
            os.truncate(file, 100)
            os.kill(os.getpid(), signal.SIGKILL)

    writing.write_tensors = write_half
    run(folder)


def test_a_killed_run_goes_on_to_the_same_codes(tmp_path, monkeypatch):
    child = multiprocessing.get_context("spawn").Process(
        target=die_while_saving, args=(tmp_path, 7)
    )
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    assert_resumes(tmp_path, 7, monkeypatch)


@pytest.mark.parametrize("saved", [0, 2, 4, 6, 9])
def test_a_run_that_filled_the_disk_goes_on_to_the_same_codes(saved, tmp_path, monkeypatch):
    write, model = writing.write_tensors, jobs.Mixture()

    def until_full(file, *args):
        if file.name == f"solved-{saved:06}.safetensors":
            raise OSError(errno.ENOSPC, "No space left on device")
        write(file, *args)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Make room"):
        patch.setattr(writing, "write_tensors", until_full)
        run(tmp_path, model)
    assert not jobs.weights(model)
    assert_resumes(tmp_path, saved, monkeypatch)


def test_a_changed_model_config_or_data_is_refused(tmp_path):
    run(tmp_path)
    changed = jobs.Mixture()
    changed.last.bias.data += 1
    with pytest.raises(ValueError, match="different model:"):
        run(tmp_path, model=changed)
    with pytest.raises(ValueError, match="different config:"):
        run(tmp_path, config=gptq_int4(damping=0.1))
    with pytest.raises(ValueError, match="different calibration:"):
        run(tmp_path, batches=jobs.batches()[::-1])


def test_a_damaged_file_is_named_and_can_be_deleted(tmp_path, monkeypatch):
    run(tmp_path)
    file = tmp_path / "rank-0" / "solved-000005.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\xff")
    with pytest.raises(ValueError, match=r"solved-000005\.safetensors is damaged"):
        run(tmp_path)
    file.unlink()
    assert_resumes(tmp_path, 5, monkeypatch)


@pytest.mark.parametrize("name", ["bell4", "q4_1", "nvfp4"])
def test_types_and_rotations_come_back_from_the_folder(name, tmp_path, monkeypatch):
    first = run(tmp_path, config=gptq(name, rotate=True))
    monkeypatch.setattr(Config, "solve", None)
    again = run(tmp_path, config=gptq(name, rotate=True))
    torch.testing.assert_close(again[0], first[0], rtol=0, atol=0)
    assert again[1] == first[1]
