"""What a format is: the matrices that it holds, and their tensors, to and from `Affine`."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from qsubclass.affine import Affine, consecutive_groups, group_count
from qsubclass.formats.settings import Settings
from qsubclass.layouts.base import Activations, Scheme
from qsubclass.storage.reading import FLOATS, CheckpointError, Entry, TensorFiles

IRREGULAR_KEY, IRREGULAR_VERSION = "qsubclass.weights", 1
"""In a header: the manifest of weights that the field's formats have no names for"""


class Matrix(NamedTuple):
    """One quantized matrix, unpacked, with what happens to its inputs."""

    affine: Affine
    activations: Activations = None
    input_grid: Tensor | None = None


class Slot(NamedTuple):
    """What a file's header says of one of a matrix's tensors."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def words(*shape: int) -> Slot:
    return Slot(torch.int32, shape)


def halves(*shape: int) -> Slot:
    """Scales, which take 16 bits wherever that is exact."""
    return Slot(torch.float16, shape)


class Header(NamedTuple):
    """What is known of a matrix without its values."""

    n: int
    k: int
    scheme: Scheme
    act_order: bool = False

    @property
    def groups(self) -> int:
        return group_count(self.k, self.scheme.group_size)


@dataclass(frozen=True)
class Stored:
    """One module's tensors in a checkpoint."""

    files: TensorFiles
    name: str
    device: torch.device | str = "cpu"

    def key(self, part: str) -> str:
        return f"{self.name}.{part}" if self.name else part

    def __contains__(self, part: str) -> bool:
        return self.key(part) in self.files.entries

    def error(self, part: str, cause: str) -> CheckpointError:
        return self.files.error(self.key(part), cause)

    def entry(self, part: str) -> Entry:
        return self.files.entry(self.key(part))

    def size(self, part: str, dtypes: Sequence[torch.dtype]) -> tuple[int, int]:
        """The shape of a tensor that must be a matrix."""
        shape = self.files.entry(self.key(part), dtypes).shape
        if len(shape) != 2 or 0 in shape:
            raise self.error(part, f"has shape {list(shape)}, but must be a non-empty matrix")
        return shape[0], shape[1]

    def expect(self, header: Header, part: str, dtypes: Sequence[torch.dtype], *shape: int) -> None:
        grid = f"bits={header.scheme.bits} and group_size={header.scheme.group_size}"
        reason = f"a [{header.n}, {header.k}] weight with {grid}"
        self.files.entry(self.key(part), dtypes, shape, reason)

    def expect_all(self, header: Header, slots: Mapping[str, Slot], *batch: int) -> Header:
        """Raise unless these tensors are there. Scales may be of any float dtype."""
        for part, (dtype, shape) in slots.items():
            self.expect(header, part, FLOATS if dtype == torch.float16 else [dtype], *batch, *shape)
        return header

    def read(self, part: str) -> Tensor:
        """Floats of one byte come as uint8."""
        tensor = self.files.read(self.key(part))
        tensor = (
            tensor.view(torch.uint8)
            if tensor.is_floating_point() and tensor.itemsize == 1
            else tensor
        )
        if tensor.is_floating_point() and not all(map(math.isfinite, tensor.aminmax())):
            raise self.error(part, "is not finite: it holds NaN or infinity")
        return tensor.to(self.device)

    def affine(
        self,
        scheme: Scheme,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        g_idx_part: str | None = None,
    ) -> Affine:
        """From tensors of checked shapes, whose values are in range for having been bit fields."""
        if zeros is not None and (zeros == 1 << scheme.bits - 1).all():
            zeros = None
        if g_idx_part is None or g_idx_part not in self:
            return Affine.of(codes, scales, zeros, scheme.bits, scheme.group_size)
        g_idx = self.read(g_idx_part)
        if g_idx.equal(consecutive_groups(len(g_idx), scheme.group_size, g_idx.device).to(g_idx)):
            return self.affine(scheme, codes, scales, zeros)  # the usual case, and quicker
        try:
            return Affine.checked(codes, scales, zeros, g_idx, scheme.bits, scheme.group_size)
        except ValueError as error:
            raise self.error(g_idx_part, f"is out of range or uneven: {error}") from None


class Layer(NamedTuple):
    """A matrix that is about to be written."""

    name: str
    """The prefix of its tensors."""
    model_name: str
    """What transformers calls the module, which for some architectures is another name."""
    header: Header
    kind: str = "linear"
    """One of "linear", "head", "conv1d", "embedding", "expert" and "other"."""
    tied: bool = False
    """Whether another module holds the same weight."""
    joined: tuple[str, ...] = ()
    """What transformers calls the other modules whose rows it holds, such as k and v beside q."""


class Format(ABC):
    """Which matrices it holds, and as which tensors."""

    name: ClassVar[str]
    container: ClassVar[str]
    """The kind of file or folder that its tensors go in"""
    sets_the_budget: ClassVar[bool] = False
    """Whether `gptq_auto` counts weights as it stores them, and not as they lie in memory"""
    vector_dtype: ClassVar[torch.dtype | None] = None
    """What it stores vectors and routers as, if not as the model has them"""
    types: ClassVar[Collection[str]] = ()
    """The number types that it holds, beside plain integers"""
    rotates: ClassVar[bool] = False
    activations: ClassVar[Collection[str]] = ("int8", "int8_static")
    """Those that `scheme_refusal` knows of"""

    @classmethod
    @abstractmethod
    def tensors(cls, header: Header) -> dict[str, Slot]:
        """What a matrix is stored as. Every size is a sum of these."""

    @classmethod
    def scheme_refusal(cls, scheme: Scheme) -> str | None:
        """What the format takes instead, if it cannot hold the scheme."""
        return None

    @classmethod
    def refusal(cls, layer: Layer, layers: Sequence[Layer]) -> str | None:
        """The same for one of a model's `layers`, whose shape is known."""
        scheme = layer.header.scheme
        if scheme.type and scheme.type not in cls.types:
            return f"has no number type {scheme.type}: {cls._way_out()}"
        if scheme.rotation and not cls.rotates:
            return f"has no place for a rotation: {cls._way_out()}"
        if scheme.activations and scheme.activations not in cls.activations:
            return f"has no place for {scheme.activations} activations: use activations=None"
        return cls.scheme_refusal(scheme) or cls.shape_refusal(layer, layers)

    @classmethod
    def _way_out(cls) -> str:
        return f"quantize with gptq_int4(), or with gptq_auto(target={cls.name!r})"

    @classmethod
    def shape_refusal(cls, layer: Layer, layers: Sequence[Layer]) -> str | None:
        return None


class FolderReader(ABC):
    """Reads the checkpoint that a quantization config describes."""

    name: ClassVar[str]
    methods: ClassVar[tuple[str, ...]] = ()
    """The values of `quant_method` that stand for it"""
    markers: ClassVar[tuple[str, ...]]
    """Tensors that only a quantized module has."""
    parts: ClassVar[tuple[str, ...]]
    """Every tensor that belongs to a quantized weight."""
    advises_activations: ClassVar[bool] = False
    """Whether its rounding of inputs is only for GPUs that are faster so. We leave them exact."""
    scales_activations: ClassVar[bool] = False
    """Whether an activation function may have `scales` of its own."""

    def __init__(self, settings: Settings, guess_zeros: bool = False) -> None:
        """With `guess_zeros`, zero points that the file has lost get a warning, not an error."""
        self.settings, self.guess_zeros = settings, guess_zeros
        self.configure(settings)

    @classmethod
    def variant(cls, settings: Settings) -> str:
        """The name of the format that a config with one of `methods` describes."""
        return cls.name

    @abstractmethod
    def configure(self, settings: Settings) -> None:
        """Read the config, and raise for what is not supported."""

    def view(self, files: TensorFiles) -> TensorFiles:
        """The files with a module for each matrix, where they store several as one."""
        return files

    def modules(self, files: TensorFiles) -> list[str]:
        """The quantized modules. Tensors say which they are, and the config how to read them."""
        split = (key.rpartition(".") for key in files.entries)
        return sorted({module for module, _, part in split if part in self.markers})

    @abstractmethod
    def describe(self, stored: Stored) -> Header:
        """Check every dtype and shape against the config, without reading the weight."""

    @abstractmethod
    def decode(self, stored: Stored, header: Header) -> Matrix:
        """Read a module that `describe` has passed."""


class FolderFormat(Format, FolderReader):
    """A format that we also write, with these class methods."""

    container = "folder"
    side_config: ClassVar[str | None] = None
    """A file that repeats the quantization config."""

    @classmethod
    @abstractmethod
    def encode(cls, matrix: Matrix, dtype: torch.dtype) -> dict[str, Tensor]:
        """A module's tensors. Raises ValueError if a value is lost.

        Where the format has a choice, scales are stored in `dtype` if that is exact.
        """

    @classmethod
    @abstractmethod
    def config(
        cls, encoded: dict[Layer, dict[str, Tensor]], float_modules: list[str]
    ) -> dict[str, Any]:
        """The `quantization_config`. May drop from `encoded` what that config makes redundant."""


def fp16_scales(affine: Affine) -> Tensor:
    """[G, N] scales in the only dtype that GPTQ, AWQ and Marlin files have."""
    scales = affine.scales.half()
    if not torch.equal(scales.float(), affine.scales.float()):
        raise ValueError("stores scales as float16, which cannot hold this layer's exactly")
    return scales.t()


def commonest_scheme(layers: Sequence[Layer]) -> Scheme:
    return Counter(layer.header.scheme for layer in layers).most_common(1)[0][0]


def describe_scheme(scheme: Scheme) -> str:
    groups = "ungrouped" if scheme.group_size == -1 else f"group {scheme.group_size}"
    words = [f"int{scheme.bits}", groups, "symmetric" if scheme.symmetric else "asymmetric"]
    words = [scheme.type, groups] if scheme.type else words
    words += [f"rotated in blocks of {scheme.rotation}"] * bool(scheme.rotation)
    return ", ".join(words + [f"{scheme.activations} inputs"] * bool(scheme.activations))
