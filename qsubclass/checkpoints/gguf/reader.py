"""Finds each of a model's tensors in a file, and reads it packed or as floats."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qsubclass.checkpoints.gguf import hadamard, rope
from qsubclass.checkpoints.gguf.tensors import HEAD, Route, head_dim
from qsubclass.diagnostics import listed
from qsubclass.formats.base import Matrix
from qsubclass.formats.gguf import blocks
from qsubclass.formats.gguf.reading import GgufFile
from qsubclass.formats.gguf.writing import ARCHITECTURE
from qsubclass.storage.reading import CheckpointError


class Piece(NamedTuple):
    key: str
    rows: slice = slice(None)


class Reader:
    def __init__(self, file: GgufFile, config: Any) -> None:
        self._file, self._config = file, config
        self._rotations, self._used = hadamard.from_metadata(file), {HEAD, *rope.TENSORS}

    def find(self, name: str, like: Tensor) -> list[Piece]:
        """What makes up the model's tensor, if the file has it."""
        file, route = self._file, Route(name, self._config)
        if not route.keys:
            return []
        keys, shape, rows = route.keys, list(route.file_shape(like.shape)), slice(None)
        if keys[0] not in file.entries:  # the file may join what the model splits, or the reverse
            if (
                joined := re.sub(r"ffn_gate_exps|(?<=attn_)[qkv](?=\.)", _joined, keys[0])
            ) in file.entries:
                keys = [joined]
                if "attn_" in joined:
                    rows, shape[0] = self._rows_in_qkv(route.kind[-1])
            elif "gate_up_exps" in keys[0]:
                keys = [keys[0].replace("gate_up", half) for half in ("gate", "up")]
            elif keys[0] == HEAD or keys[0].startswith("cls") or keys[0].endswith(".bias"):
                return []
        if len(keys) > 1:
            shape[route.row_axis] //= len(keys)
        for key in keys:
            file.entry(key)
            found = list(file.shapes[key])
            if found != shape and found != [1, *shape]:
                raise file.error(key, f"has shape {found}, but the file's sizes need {shape}")
            self._used.add(key)
            if file.types[key] == "NVFP4":
                self._used.update(_beside(key, end) for end in ("scale", "input_scale"))
        return [Piece(key, rows) for key in keys]

    def _rows_in_qkv(self, which: str) -> tuple[slice, int]:
        config = self._config
        q, kv = (
            n * head_dim(config) for n in (config.num_attention_heads, config.num_key_value_heads)
        )
        start, end = {"q": (0, q), "k": (q, q + kv), "v": (q + kv, q + 2 * kv)}[which]
        return slice(start, end), q + 2 * kv

    def check_all_found(self) -> None:
        layers = self._config.num_hidden_layers
        own_keys = layers - getattr(self._config, "num_kv_shared_layers", 0)
        predictors = self._file.get(
            f"{self._file.get(ARCHITECTURE, str)}.nextn_predict_layers", int, 0
        )

        def is_unused(key: str) -> bool:  # by llama.cpp too
            if not (block := re.match(r"blk\.(\d{1,9})\.(attn_[kv][._])?", key)):
                return False
            return (
                int(block[1]) >= (own_keys if block[2] else layers)
                and int(block[1]) < layers + predictors
            )

        if spare := listed(
            k for k in self._file.entries if k not in self._used and not is_unused(k)
        ):
            raise CheckpointError(
                f"{self._file.path}: transformers' model has no place for {spare}"
            )

    def stays_packed(self, route: Route, pieces: list[Piece], like: Tensor) -> bool:
        kind, *others = {self._file.types[piece.key] for piece in pieces}
        rotated = {piece.key in self._rotations for piece in pieces}
        is_reordered = route.columns() is not None and not self._in_model_order(pieces[0])
        fits = len(rotated) == 1 and not (is_reordered and any(rotated))
        return fits and not others and kind in blocks.TYPES and not route.stays_float32(like)

    def _in_model_order(self, piece: Piece) -> bool:
        return piece.key in self._rotations and self._file.get(hadamard.MODEL_ORDER, bool, False)

    def _numbers(self, key: str, end: str, count: int) -> list[float] | None:
        """NVFP4's float for each matrix, if the file has one. Gemma 4 has such a name in use."""
        name, file = _beside(key, end), self._file
        is_taken = self._config.model_type == "gemma4_text" and name.endswith("ffn_down_exps.scale")
        if file.types[key] != "NVFP4" or name not in file.entries or is_taken:
            return None
        file.entry(name, [torch.float32], [count], key)
        if not ((values := file.read(name)).isfinite() & (values > 0)).all():
            raise file.error(name, "must be positive and finite")
        return values.tolist()

    def matrices(self, route: Route, pieces: list[Piece], device: torch.device) -> list[Matrix]:
        """The matrix, or one for each expert. They are decoded together, and so come out alike."""
        file, key = self._file, pieces[0].key
        stacks = [
            file.read(p.key).view(-1, *file.entries[p.key].shape[-2:])[:, p.rows] for p in pieces
        ]
        count, height = stacks[0].shape[:2]
        outers = [self._numbers(p.key, "scale", count) or [1.0] * count for p in pieces]
        outer = torch.tensor(outers, device="cpu").T.flatten().repeat_interleave(height)
        rows = (torch.cat(stacks, 1) if stacks[1:] else stacks[0]).flatten(0, 1)
        try:
            whole = blocks.decode(rows, blocks.TYPES[file.types[key]], outer)
        except ValueError as error:
            raise file.error(key, str(error)) from None
        whole, matrices = replace(whole, rotation=self._rotations.get(key)), []
        inputs = self._numbers(key, "input_scale", count)
        for index in range(count):
            affine = whole.map(lambda tensor, index=index: tensor.chunk(count)[index])  # type: ignore[misc]
            affine = route.matrix_from_file(affine, self._in_model_order(pieces[0])).to(device)
            grid = torch.tensor([inputs[index], 0], device=device) if inputs else None
            matrices.append(Matrix(affine, "nvfp4" if inputs else None, grid))
        return matrices

    def floats(self, route: Route, pieces: list[Piece], shape: torch.Size) -> Tensor:
        parts = []
        for piece in pieces:
            values = self._file.read_float(piece.key)
            if outers := self._numbers(piece.key, "scale", values.shape[:-2].numel()):
                values = values * values.new_tensor(outers).view(*values.shape[:-2], 1, 1)
            if rotation := self._rotations.get(piece.key):
                values = rotation.restore(values)
            if self._in_model_order(piece) and (columns := route.columns()) is not None:
                values = values[:, columns]
            parts.append(values[piece.rows])
        return route.from_file(torch.cat(parts, route.row_axis) if parts[1:] else parts[0], shape)


def _joined(part: re.Match[str]) -> str:
    return "qkv" if len(part[0]) == 1 else "ffn_gate_up_exps"


def _beside(key: str, end: str) -> str:
    return key.removesuffix("weight") + end
