"""`quant_method: "mxfp4"`, as in gpt-oss. Read only.

A stack of experts `w` is `w_blocks`, uint8 [E, N, K/32, 16], and `w_scales`, uint8 [E, N, K/32].
The model holds it as [E, K, N].
"""

from typing import Any

from torch import Tensor

from qsubclass.formats import small_floats as floats
from qsubclass.formats.base import IRREGULAR_KEY, FolderReader, Header, Matrix, Stored
from qsubclass.formats.settings import Settings
from qsubclass.storage.reading import Entry, TensorFiles

_MOST_EXPERTS = 1 << 12


class _ByExpert(TensorFiles):
    """The same files, with expert e of `w` as the module `w.e`."""

    def __init__(self, files: TensorFiles) -> None:
        self.path, self.entries, self._files = files.path, dict(files.entries), files
        self._pieces: dict[str, tuple[str, int]] = {}
        self._stacks: dict[str, Any] = {}
        self._latest: dict[str, Tensor] = {}
        for key in (key for key in files.entries if key.endswith("_blocks")):
            name, shape = key.removesuffix("_blocks"), files.entry(key, floats.BYTES).shape
            if len(shape) != 4 or shape[3] != 16 or not 0 < shape[0] <= _MOST_EXPERTS:
                raise files.error(key, f"has shape {list(shape)}, but must be [E, N, K/32, 16]")
            files.entry(f"{name}_scales", None, shape[:3], key)
            self._stacks[name] = {"experts": shape[0], "transposed": True}
            for part, width in (("blocks", 16 * shape[2]), ("scales", shape[2])):
                file, dtype, _ = self.entries.pop(f"{name}_{part}")
                for expert in range(shape[0]):
                    self.entries[f"{name}.{expert}.{part}"] = Entry(file, dtype, (shape[1], width))
                    self._pieces[f"{name}.{expert}.{part}"] = f"{name}_{part}", expert

    def read(self, name: str) -> Tensor:
        if name not in self._pieces:
            return self._files.read(name)
        key, expert = self._pieces[name]
        if key not in self._latest:  # a stack's blocks and scales are asked for in turn
            self._latest = dict(list(self._latest.items())[-1:]) | {key: self._files.read(key)}
        return self._latest[key][expert].flatten(1)

    def manifest(self, key: str, newest: int) -> dict[str, Any] | None:
        return {"weights": self._stacks} if key == IRREGULAR_KEY else None


class Mxfp4(FolderReader):
    name = "mxfp4"
    methods = ("mxfp4",)
    markers, parts = ("blocks",), ("blocks", "scales")

    def configure(self, settings: Settings) -> None:
        pass

    def view(self, files: TensorFiles) -> TensorFiles:
        return _ByExpert(files)

    def describe(self, stored: Stored) -> Header:
        return floats.fp4_header(stored, floats.scheme_of("mxfp4"), "blocks", "scales")

    def decode(self, stored: Stored, header: Header) -> Matrix:
        return Matrix(floats.read_fp4(stored, header, "blocks", "scales"))
