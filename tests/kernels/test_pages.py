import torch

from qsubclass.kernels.cpu.pages import filled_pages, use_huge_pages

MIB = 1 << 20


def test_only_pages_that_weights_mostly_fill_are_chosen():
    spans = [(3 * MIB + 1, 4 * MIB), (20 * MIB, MIB // 2), (21 * MIB, MIB // 2), (40 * MIB, 9)]
    assert filled_pages(spans) == [4 * MIB, 6 * MIB, 20 * MIB]


def test_no_address_or_value_changes():
    weight = torch.arange(4 * MIB)
    address = weight.data_ptr()
    use_huge_pages([weight, torch.empty(0)])
    assert weight.data_ptr() == address and torch.equal(weight, torch.arange(4 * MIB))
