"""Where a model's tensor lies in a file, and how it is reordered or changed on the way."""

import functools
import re
from dataclasses import dataclass, replace
from typing import Any

import gguf
import torch
from torch import Tensor

from qsubclass.affine import Affine, consecutive_groups, group_width
from qsubclass.checkpoints.gguf.families import FAMILIES

EMBEDDING, HEAD = "token_embd.weight", "output.weight"


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


@functools.cache
def _tensor_names(architecture: str, blocks: int) -> gguf.TensorNameMap:
    (found,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    return gguf.get_tensor_name_map(found, blocks)


def keys_of(name: str, config: Any) -> list[str]:
    """The file's tensors that share the rows of the model's tensor `name`. Empty if unknown."""
    family = FAMILIES[config.model_type]
    for end, keys in family.names.items():
        if block := re.fullmatch(rf"model\.layers\.(\d+)\.(.*\.)?{re.escape(end)}", name):
            return [f"blk.{block[1]}.{key}" for key in keys.split()]
    module, kind = (name[:-5], "bias") if name.endswith(".bias") else (name, "weight")
    key = _tensor_names(family.name, config.num_hidden_layers).get_name(
        module.removesuffix(".weight")
    )
    return [f"{key}.{kind}"] if key else []


@dataclass(frozen=True)
class Route:
    """One tensor's way from the model to the file. `keys` share its rows evenly."""

    name: str
    config: Any

    @functools.cached_property
    def keys(self) -> list[str]:
        return keys_of(self.name, self.config)

    @property
    def kind(self) -> str:
        """Such as "attn_q" """
        return re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", self.keys[0])

    @property
    def is_transposed(self) -> bool:
        """Whether the model holds it as [experts, in, out]."""
        return self.config.model_type == "gpt_oss" and self.keys[0].endswith("_exps.weight")

    @property
    def row_axis(self) -> int:
        """Of the tensor as the file has it."""
        return -1 if self.keys[0].endswith((".bias", "ssm_a")) else -2

    def stays_float32(self, tensor: Tensor) -> bool:
        """Whether llama.cpp takes it only so."""
        is_small = self.kind.startswith(("ffn_gate_inp", "ssm_conv1d", "shortconv.conv"))
        return is_small or tensor.dim() == 1 or self.keys[0].endswith(".bias")

    def file_shape(self, shape: torch.Size) -> tuple[int, ...]:
        """Of all its keys together."""
        if self.kind in ("ssm_conv1d", "shortconv.conv"):
            return shape[0], shape[2]
        if self.kind == "ffn_gate_inp_shexp":
            return (shape[1],)
        return (*shape[:-2], shape[-1], shape[-2]) if self.is_transposed else tuple(shape)

    def rows(self, count: int) -> Tensor | None:
        """The model's row for each of the file's, if they differ."""
        config, order = self.config, torch.arange(count, device="cpu")
        if FAMILIES[config.model_type].adjacent_pairs and self.kind in ("attn_q", "attn_k"):
            return order.view(-1, 2, head_dim(config) // 2).mT.flatten()
        if config.model_type == "gpt_oss" and len(self.keys) == 2:  # gate and up take turns
            return order.view(-1, 2).T.flatten()
        if self.kind in ("attn_qkv", "ssm_conv1d") and (heads := self._tiled(None)) is not None:
            return torch.cat([order[: count - len(heads)], heads + count - len(heads)])
        return self._tiled(count) if self.kind in _BY_VALUE_HEAD else None

    def columns(self) -> Tensor | None:
        """The same for its columns."""
        return self._tiled(None) if self.kind == "ssm_out" else None

    def _tiled(self, count: int | None) -> Tensor | None:
        """A delta net's value heads lie by key head in the model, and take turns in the file."""
        keys = getattr(self.config, "linear_num_key_heads", None)
        if keys is None or keys == (values := self.config.linear_num_value_heads):
            return None
        order = torch.arange(count or values * self.config.linear_value_head_dim, device="cpu")
        return order.view(keys, values // keys, -1).transpose(0, 1).flatten()

    def _is_shifted(self) -> bool:
        is_norm = self.name.endswith("norm.weight") and self.kind != "ssm_norm"
        return is_norm and FAMILIES[self.config.model_type].shifted_norms

    def to_file(self, tensor: Tensor) -> Tensor:
        """A float tensor's values for all its keys."""
        tensor = tensor.mT if self.is_transposed else tensor.reshape(self.file_shape(tensor.shape))
        tensor = self._reorder(tensor, back=False)
        if self.kind == "ssm_a":
            return -tensor.float().exp()
        return tensor.float() + 1 if self._is_shifted() else tensor

    def from_file(self, tensor: Tensor, shape: torch.Size) -> Tensor:
        """The inverse of `to_file`."""
        if self.kind == "ssm_a":
            tensor = (-tensor).log()
        tensor = self._reorder(tensor.float() - 1 if self._is_shifted() else tensor, back=True)
        return tensor.mT.contiguous() if self.is_transposed else tensor.reshape(shape)

    def _reorder(self, tensor: Tensor, back: bool) -> Tensor:
        if tensor.dim() < -self.row_axis:
            return tensor
        for axis, order in (
            (self.row_axis, self.rows(tensor.shape[self.row_axis])),
            (-1, self.columns()),
        ):
            if order is not None:
                tensor = tensor.index_select(
                    axis, (order.argsort() if back else order).to(tensor.device)
                )
        return tensor

    def matrix_to_file(self, affine: Affine) -> Affine:
        """Raises ValueError if the file's order of columns cuts through groups."""
        if (rows := self.rows(len(affine.codes))) is not None:
            affine = affine.map(lambda tensor: tensor[rows])
        if (columns := self.columns()) is None or affine.rotation:
            return affine
        k = len(columns)
        groups = consecutive_groups(k, affine.group_size) if affine.g_idx is None else affine.g_idx
        groups, width = groups.cpu()[columns], group_width(k, affine.group_size)
        picks = {"codes": columns} | dict.fromkeys(
            ("scales", "zeros", "offsets"), _runs(groups, width)
        )
        if affine.type and (block := affine.type.block) > 0:
            picks["outer"] = _runs(groups // (block // width), block)
        moved: Any = {n: t[:, picks[n]] for n, t in affine.by_row().items() if n in picks}
        return replace(affine, g_idx=None, **moved)

    def matrix_from_file(self, affine: Affine, in_model_order: bool) -> Affine:
        """The inverse. Columns that cannot move with their groups become an act-order."""
        if (rows := self.rows(len(affine.codes))) is not None:
            affine = affine.map(lambda tensor: tensor[rows.argsort()])
        if in_model_order or (columns := self.columns()) is None:
            return affine
        back, k = columns.argsort(), len(columns)
        groups, width = (
            consecutive_groups(k, affine.group_size)[back],
            group_width(k, affine.group_size),
        )
        affine = replace(affine, codes=affine.codes[:, back])
        if self.config.linear_value_head_dim % width or (affine.type and affine.type.block > 0):
            return replace(affine, g_idx=None if width == k else groups)
        grids = affine.by_row().keys() - {"codes", "outer"}
        return replace(
            affine, **{name: getattr(affine, name)[:, groups[::width]] for name in grids}
        )


_BY_VALUE_HEAD = ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt")


def _runs(numbers: Tensor, length: int) -> Tensor:
    """The one number of each run."""
    if not torch.equal(numbers[::length].repeat_interleave(length)[: len(numbers)], numbers):
        raise ValueError(CUT_HEADS)
    return numbers[::length].long()


CUT_HEADS = "orders this layer's heads otherwise, which cuts through its groups"
