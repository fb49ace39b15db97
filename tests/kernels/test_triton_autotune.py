"""The autotuner's choice, through Triton's own `do_bench` on a simulated GPU clock."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from qsubclass import FallbackWarning

triton = pytest.importorskip("triton")

from qsubclass.kernels.triton import autotune, tiles  # noqa: E402
from qsubclass.kernels.triton.launch import Chip  # noqa: E402
from qsubclass.kernels.triton.operands import Format  # noqa: E402

H100 = Chip(132, 227 << 10, 9)
RIGHT = torch.tensor([[1000.0, -2000.0, 500.0], [10.0, 30.0, -20.0]]).half()


@pytest.fixture
def choose(monkeypatch):
    """choose(*milliseconds) tunes one shape, whose candidates are their own running times.

    Each writes `RIGHT` to one output, unless `writes` has another function for it.
    """
    clock = SimpleNamespace(now=0.0)

    class Event:
        def __init__(self, enable_timing):
            pass

        def record(self):
            self.time = clock.now

        def elapsed_time(self, end):
            return end.time - self.time

    def wait(milliseconds):
        if milliseconds is None:
            raise torch.OutOfMemoryError
        clock.now += milliseconds

    def choose(*times, writes=None):
        out = torch.empty_like(RIGHT)

        def run(milliseconds):
            wait(milliseconds)
            (writes or {}).get(milliseconds, lambda out: out.copy_(RIGHT))(out)
            return [out.new_zeros(1), out]

        return autotune.fastest("shape", lambda: times, run, torch.device("cuda"))

    driver = SimpleNamespace(
        get_device_interface=lambda: SimpleNamespace(Event=Event, synchronize=lambda: None),
        get_empty_cache_for_benchmark=lambda: None,
        clear_cache=lambda cache: wait(0.1),
    )
    monkeypatch.setattr(
        triton.testing, "runtime", SimpleNamespace(driver=SimpleNamespace(active=driver))
    )
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(autotune, "_chosen", {})
    return choose


def test_the_fastest_wins_and_is_remembered(choose):
    assert choose(0.03, 20.0, 0.01, 0.02) == 0.01
    assert choose(0.03, 0.001) == 0.01


def test_a_narrow_lead_does_not_unseat_the_default(choose):
    assert choose(1.0, 0.98) == 1.0


def test_without_memory_to_time_in_the_default_serves(choose):
    assert choose(1.0, 0.5, None) == 1.0


def test_a_capture_gets_the_default_and_leaves_the_shape_untuned(choose, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        assert choose(1.0, 0.5) == 1.0
    assert choose(1.0, 0.5) == 0.5


@pytest.mark.parametrize(
    "write",
    [
        lambda out: None,
        lambda out: out.copy_(RIGHT)[1, 0].zero_(),
        lambda out: out.copy_(RIGHT)[0, 2].fill_(torch.inf),
    ],
    ids=["nothing", "in a small row", "infinity"],
)
def test_a_wrong_result_cannot_win(choose, write):
    with pytest.warns(FallbackWarning, match="other results as 0.2 than as 1.0"):
        assert choose(1.0, 0.2, 0.5, writes={0.2: write}) == 0.5


def test_rounding_and_the_inputs_own_nans_are_no_fault(choose):
    right = RIGHT.index_fill(0, torch.tensor(1), torch.nan)
    writes = {1.0: lambda out: out.copy_(right), 0.5: lambda out: out.copy_(right * 1.001)}
    assert choose(1.0, 0.5, writes=writes) == 0.5


@pytest.mark.parametrize("value", [0, torch.nan])
def test_results_that_prove_nothing_leave_the_shape_untuned(choose, value):
    assert choose(1.0, 0.5, writes=dict.fromkeys((1.0, 0.5), lambda out: out.fill_(value))) == 1.0
    assert choose(1.0, 0.5) == 0.5


def test_a_rival_that_cannot_be_built_is_left_out(choose):
    def too_large(out):
        raise triton.OutOfResources(2, 1, "shared memory")

    with pytest.warns(FallbackWarning, match="cannot be built as 0.2"):
        assert choose(1.0, 0.2, 0.5, writes={0.2: too_large}) == 0.5


def test_small_groups_get_more_rivals_and_the_same_default():
    large, small = (
        tiles.weight_only(16, torch.float16, Format(0, 0, 8192, 8192, None, 4, group), H100)
        for group in (128, 64)
    )
    assert large == [tiles.Tile(16, 128, 128, 4, 4, splits) for splits in (4, 2, 6, 8)]
    assert small[:4] == large
    assert small[-1] == large[0]._replace(registers=128)
    assert {(tile.bn, tile.bk) for tile in small[4:-1]} == {(64, 256), (128, 64)}


@pytest.mark.parametrize("tokens", [1, 4, 16, 512, 8192])
def test_experts_fill_the_chip_with_tiles_that_suit_their_share(tokens):
    format = Format(0, 0, 2048, 2048, None, 4, 64)
    tile, *_ = tiles.experts(8 * tokens, 64, torch.bfloat16, format, H100)
    assert tile.bm == {512: 128, 8192: 256}.get(tokens, 16)
    programs = tiles.expert_tiles(8 * tokens, 64, tile.bm) * (2048 // tile.bn) * tile.splits
    assert programs >= H100.multiprocessors
