"""One file a format: its tensors and config, to and from `Affine`."""

from collections.abc import Sequence

from qsubclass.formats import auto_round
from qsubclass.formats.awq import Awq
from qsubclass.formats.base import FolderFormat, FolderReader, Format, Layer, describe_scheme
from qsubclass.formats.bitsandbytes import Bitsandbytes
from qsubclass.formats.compressed_tensors import CompressedTensors
from qsubclass.formats.fp8 import Fp8, ModelOpt
from qsubclass.formats.gguf.blocks import Gguf
from qsubclass.formats.gptq import GptqV1, GptqV2
from qsubclass.formats.marlin import Marlin
from qsubclass.formats.mxfp4 import Mxfp4
from qsubclass.formats.native import Native
from qsubclass.formats.settings import Settings

FORMATS: dict[str, type[Format]] = {
    cls.name: cls for cls in (CompressedTensors, GptqV1, GptqV2, Awq, Marlin, Gguf, Native)
}
_READ_ONLY: tuple[type[FolderReader], ...] = (Fp8, ModelOpt, Mxfp4, Bitsandbytes)
DEFAULT = CompressedTensors.name


class UnfitError(ValueError):
    """A format cannot hold a model exactly."""


def format_named(name: str) -> type[Format]:
    if str(name).lower() not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(map(repr, FORMATS))}, not {name!r}")
    return FORMATS[name.lower()]


def _in_folders() -> dict[str, type[FolderFormat]]:
    return {name: cls for name, cls in FORMATS.items() if issubclass(cls, FolderFormat)}


def format_of(settings: Settings, guess_zeros: bool = False) -> FolderReader:
    """The format that a quantization config describes."""
    if settings.method in auto_round.METHODS:
        settings = auto_round.translate(settings)
    readers = {cls.name: cls for cls in (*_in_folders().values(), *_READ_ONLY)}
    by_method = {method: cls for cls in readers.values() for method in cls.methods}
    family = by_method[settings.choice("quant_method", by_method, settings.method)]
    return readers[family.variant(settings)](settings, guess_zeros)


def check_holds(format: type[Format], layers: Sequence[Layer]) -> None:
    """Raise, with the formats that would do, unless this one holds all these layers exactly."""
    for layer in layers:
        if refusal := format.refusal(layer, layers):
            header, others = layer.header, list[type[Format]]([*_in_folders().values(), Native])
            able = [cls.name for cls in others if not any(cls.refusal(x, layers) for x in layers)]
            raise UnfitError(
                f"cannot save {layer.name!r} ([{header.n}, {header.k}], "
                f"{describe_scheme(header.scheme)}): format {format.name!r} {refusal}. Formats "
                f"that can hold this model: {', '.join(able)}."
            )


def usual_format(layers: Sequence[Layer]) -> type[Format]:
    """compressed-tensors where that holds these layers, and otherwise our own."""
    refused = any(CompressedTensors.refusal(layer, layers) for layer in layers)
    return Native if refused else CompressedTensors
