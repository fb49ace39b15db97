"""GPTQ checkpoints, versions 1 and 2.

qweight: int32 [K * bits/32, N], each column a bit stream. qzeros: int32 [G, N * bits/32], each row
a stream, holding z in version 2 and z - 1 in version 1. scales: float16 [G, N]. g_idx: int32 [K].
"""

import re
import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor

from qsubclass.affine import consecutive_groups
from qsubclass.bits import pack_bits, unpack_bits, word_count
from qsubclass.formats import joined
from qsubclass.formats.base import (
    FolderFormat,
    Header,
    Layer,
    Matrix,
    Slot,
    Stored,
    commonest_scheme,
    fp16_scales,
    halves,
    words,
)
from qsubclass.formats.settings import Pattern, Settings
from qsubclass.layouts import Scheme
from qsubclass.storage.reading import FLOATS, INDICES, WORDS

_BITS = (2, 3, 4, 8)
"""GPTQModel keeps 5 to 7 bits for another layout, `gptq_p`."""


class GptqV2(FolderFormat):
    name = "gptq_v2"
    markers: ClassVar[tuple[str, ...]] = ("qweight", "qzeros", "g_idx")
    parts = (*markers, "scales")
    side_config = "quantize_config.json"

    def configure(self, settings: Settings) -> None:
        settings.choice("pack_dtype", ("int32", "torch.int32"), "int32")
        for key in ("rotation", "adapter"):
            if settings.get(key):
                raise settings.error(f"{key}={settings.get(key)!r} is not supported")
        self._rules: list[tuple[Pattern, Settings | None]] = []
        dynamic = settings.section("dynamic")
        # Exclusions go first, as in GPTQModel, which is what writes these rules.
        for rule in sorted(dynamic.values, key=lambda rule: not rule.startswith("-:")):
            pattern = dynamic.pattern(re.sub(r"^[+-]:", "", rule))
            self._rules.append((pattern, None if rule.startswith("-:") else dynamic.section(rule)))

    def settings_for(self, stored: Stored) -> Settings:
        """The config, under the first `dynamic` rule that matches the module."""
        for pattern, overrides in self._rules:
            if not pattern.match(stored.name):
                continue
            if overrides is None:
                raise stored.error(
                    self.markers[0],
                    f"is quantized, but the config's rule '-:{pattern.pattern}' says it is not",
                )
            return Settings({**self.settings.values, **overrides.values}, overrides.where)
        return self.settings

    def scheme(self, stored: Stored, groups: int) -> Scheme:
        settings = self.settings_for(stored)
        # Without a group size AutoGPTQ means -1 and GPTQModel 128: the scales tell which wrote it.
        group_size = settings.group_size() or (-1 if groups == 1 else 128)
        symmetric = settings.flag("sym", not settings.flag("zero_point", False))
        return Scheme(settings.choice("bits", _BITS), group_size, symmetric)

    def describe(self, stored: Stored) -> Header:
        height, n = stored.size("qweight", WORDS)
        scheme = self.scheme(stored, stored.size("scales", FLOATS)[0])
        settings, k = self.settings_for(stored), height * 32 // scheme.bits
        act_order = settings.flag("desc_act", False) and not settings.flag("static_groups", False)
        if "g_idx" in stored and len(stored.entry("g_idx").shape) == 1:
            k = stored.entry("g_idx").shape[0] or k  # exact, where the last word is not full
        header = Header(n, k, scheme, act_order)
        stored.expect_all(header, {p: s for p, s in self.tensors(header).items() if p != "g_idx"})
        if "g_idx" in stored:
            stored.expect(header, "g_idx", INDICES, k)
        elif act_order and header.groups > 1:
            raise stored.error("g_idx", "is missing, and desc_act=true means groups are shuffled")
        return header

    @classmethod
    def tensors(cls, header: Header) -> dict[str, Slot]:
        n, k, bits = header.n, header.k, header.scheme.bits
        return {
            "qweight": words(word_count(k, bits), n),
            "scales": halves(header.groups, n),
            "qzeros": words(header.groups, word_count(n, bits)),
            "g_idx": words(k),
        }

    def decode(self, stored: Stored, header: Header) -> Matrix:
        n, k, scheme, _ = header
        zeros = self.read_zeros(stored, scheme.bits, n)
        middle = 1 << scheme.bits - 1
        if scheme.symmetric and (zeros == middle + self._mislabelled_by).all():
            raise stored.error(
                "qzeros",
                f"is off by one for a symmetric {self.name!r} file, so the config's "
                "checkpoint_format names the wrong one of 'gptq' and 'gptq_v2'",
            )
        codes = unpack_bits(stored.read("qweight").t(), scheme.bits, k)
        return Matrix(stored.affine(scheme, codes, stored.read("scales").t(), zeros.t(), "g_idx"))

    _mislabelled_by = -1
    """What reading the other version's file as this one adds to its zero points."""

    def read_zeros(self, stored: Stored, bits: int, n: int) -> Tensor:
        return unpack_bits(stored.read("qzeros"), bits, n)

    @classmethod
    def stored_zeros(cls, zeros: Tensor) -> Tensor:
        return zeros

    @classmethod
    def scheme_refusal(cls, scheme: Scheme) -> str | None:
        if scheme.bits not in _BITS:
            return f"takes 2, 3, 4 or 8 bits, not {scheme.bits}"
        return "has no place for int8 activations" if scheme.activations else None

    @classmethod
    def encode(cls, matrix: Matrix, dtype: torch.dtype) -> dict[str, Tensor]:
        affine, g_idx = matrix.affine, matrix.affine.g_idx
        if g_idx is None:
            g_idx = consecutive_groups(affine.codes.shape[1], affine.group_size)
        return {
            "qweight": pack_bits(affine.codes, affine.bits).t(),
            "qzeros": pack_bits(cls.stored_zeros(affine.zeros).t(), affine.bits),
            "scales": fp16_scales(affine),
            "g_idx": g_idx,
        }

    @classmethod
    def config(
        cls, encoded: dict[Layer, dict[str, Tensor]], float_modules: list[str]
    ) -> dict[str, Any]:
        def fields(scheme: Scheme) -> dict[str, Any]:
            return {"bits": scheme.bits, "group_size": scheme.group_size, "sym": scheme.symmetric}

        usual = commonest_scheme(list(encoded))
        # Readers expect every linear layer inside a numbered block to be quantized, and no other.
        # vLLM matches the rules against the names of its joined layers, and GPTQModel against ours.
        floats = joined.with_joined_names(float_modules, encoded)
        skipped = (name for name in floats if re.search(r"(^|\.)\d+\.", name))
        dynamic: dict[str, Any] = {f"-:{re.escape(name)}$": {} for name in skipped}
        schemes = {layer.name: layer.header.scheme for layer in encoded}
        for names, parts in joined.joined_layers(encoded).items():
            # Where they differ, an asymmetric rule makes vLLM refuse rather than drop zero points.
            scheme = min((part.header.scheme for part in parts), key=lambda one: one.symmetric)
            for name in names:
                schemes.setdefault(name, scheme)
        for name in sorted(schemes):
            if schemes[name] != usual:
                dynamic[f"+:{re.escape(name)}$"] = fields(schemes[name])
        act_order = any(layer.header.act_order for layer in encoded)
        return {
            "quant_method": "gptq",
            "checkpoint_format": cls.name,
            **fields(usual),
            "desc_act": act_order,
            "lm_head": any(layer.kind == "head" for layer in encoded),
            "pack_dtype": "int32",
            **({"dynamic": dynamic} if dynamic else {}),
        }


class GptqV1(GptqV2):
    """Stores z - 1, and writers disagree on what that makes of z = 0."""

    name = "gptq"
    _mislabelled_by = 1
    methods = ("gptq",)

    @classmethod
    def variant(cls, settings: Settings) -> str:
        usual = "marlin" if settings.flag("is_marlin_format", False) else "gptq"
        key = "format" if settings.get("format") else "checkpoint_format"
        return settings.choice(key, ("gptq", "gptq_v2", "marlin"), usual)

    def read_zeros(self, stored: Stored, bits: int, n: int) -> Tensor:
        packed, top = stored.read("qzeros"), (1 << bits) - 1
        values = unpack_bits(packed, bits, n)
        suspect = values == top
        if not suspect.any():
            return values + 1
        writers = self.settings.section("meta").names("quantizer")
        if any(writer.lower().startswith("gptqmodel:") for writer in writers):
            if bits == 3:
                return (values + 1) & top
            # It takes one from every slot by one subtraction on the word, so z = 0 borrows.
            return unpack_bits((packed.long() + 0xFFFFFFFF // top).int(), bits, n)
        if bits != 3:  # a word's last slot has no neighbour to spoil
            suspect[:, 32 // bits - 1 :: 32 // bits] = False
        if suspect.any():
            problem = stored.error(
                "qzeros",
                f"has {int(suspect.sum())} ambiguous zero points: GPTQ v1 cannot store a zero "
                "point of 0, and AutoGPTQ loses its neighbours in trying",
            )
            if not self.guess_zeros:
                raise type(problem)(
                    f"{problem}. Use a gptq_v2 copy of the model, or pass "
                    "allow_ambiguous_zeros=True to read them all as 0."
                )
            warnings.warn(f"{problem}. They are read as 0, and some may be wrong.", stacklevel=2)
        return (values + 1) & top

    @classmethod
    def stored_zeros(cls, zeros: Tensor) -> Tensor:
        if (zeros == 0).any():
            raise ValueError(
                "cannot store a zero point of 0 so that its readers agree, as 'gptq_v2' can"
            )
        return zeros - 1
