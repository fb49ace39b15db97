"""`quant_method: "fp8"`, as DeepSeek and Qwen publish; and NVIDIA's Model Optimizer. Read only."""

from typing import ClassVar

from qsubclass.formats import small_floats as floats
from qsubclass.formats.base import FolderReader, Header, Matrix, Stored
from qsubclass.formats.settings import Settings
from qsubclass.layouts.base import Activations
from qsubclass.storage.reading import is_count

_CACHE_SCALES = ("k_scale", "v_scale", "kv_scale")  # for a server's FP8 cache


def read_block(settings: Settings, key: str) -> list[int] | None:
    block = settings.get(key)
    pair = isinstance(block, list) and len(block) == 2 and all(is_count(n) and n for n in block)
    if block is not None and not (pair and block[1] % 32 == 0):
        raise settings.error(f"{key} must be rows and a multiple of 32 columns, not {block!r}")
    return block


class Fp8(FolderReader):
    """Despite its name, `weight_scale_inv` multiplies."""

    name = "fp8"
    methods: ClassVar[tuple[str, ...]] = ("fp8",)
    markers: ClassVar[tuple[str, ...]] = ("weight_scale_inv", "weight_scale")
    parts: ClassVar[tuple[str, ...]] = (
        *markers,
        "weight",
        "input_scale",
        "activation_scale",
        *_CACHE_SCALES,
    )
    advises_activations = True

    def configure(self, settings: Settings) -> None:
        self._block = read_block(settings, "weight_block_size")

    def _scales(self, stored: Stored) -> str:
        return "weight_scale_inv" if "weight_scale_inv" in stored else "weight_scale"

    def describe(self, stored: Stored) -> Header:
        activations: Activations = "fp8_static" if "input_scale" in stored else "fp8"
        return floats.fp8_header(stored, self._scales(stored), self._block, activations)

    def decode(self, stored: Stored, header: Header) -> Matrix:
        affine = floats.read_fp8(stored, header, self._scales(stored), self._block)
        grid = floats.input_grid(stored, "input_scale") if "input_scale" in stored else None
        return Matrix(affine, header.scheme.activations, grid)


class ModelOpt(Fp8):
    """NVFP4 has its codes in `weight`, and a global scale that multiplies."""

    name = "modelopt"
    methods = ("modelopt", "modelopt_fp4")
    parts = (*Fp8.parts, "weight_scale_2")

    def configure(self, settings: Settings) -> None:
        fields = settings.section("quantization") if settings.get("quantization") else settings
        known = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MIXED_PRECISION")
        fields.choice("quant_algo", known)
        self._block = None

    def describe(self, stored: Stored) -> Header:
        if "weight_scale_2" not in stored:
            return super().describe(stored)
        scheme = floats.scheme_of("nvfp4", "nvfp4" if "input_scale" in stored else None)
        return floats.fp4_header(stored, scheme, "weight", "weight_scale")

    def decode(self, stored: Stored, header: Header) -> Matrix:
        if "weight_scale_2" not in stored:
            return super().decode(stored, header)
        outer = floats.read_number(stored, "weight_scale_2")
        affine = floats.read_fp4(stored, header, "weight", "weight_scale", outer)
        grid = floats.input_grid(stored, "input_scale") if "input_scale" in stored else None
        return Matrix(affine, header.scheme.activations, grid)
