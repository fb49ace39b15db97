"""The way back to a float model."""

from torch import nn

from qsubclass.tensor import AffineQuantizedTensor


def dequantize_(model: nn.Module) -> None:
    """Replace every quantized weight by a frozen float parameter of the same values, in place.

    Tied weights stay tied. Activations are no longer rounded.
    """
    floats = {
        id(weight): nn.Parameter(weight.dequantize().contiguous(), requires_grad=False)
        for weight in model.parameters()
        if isinstance(weight, AffineQuantizedTensor)
    }
    swaps = [
        (module, name, floats[id(weight)])
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False)
        if id(weight) in floats
    ]
    for module, name, weight in swaps:
        setattr(module, name, weight)
