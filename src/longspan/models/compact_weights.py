"""Reads the models of `compact.py` one tensor at a time, so that the whole model is never in memory in 16 bits."""

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers import core_model_loading as loading

from longspan.engine.hf.dequantising import quantise_parameters
from longspan.engine.hf.formats import BlockFp8, Bnb4bit, Format, Mxfp4, QuantisedTensor, decode, flat_bytes
from longspan.engine.hf.support import quantisation
from longspan.models.compact import fp8_format, held_formats
from longspan.models.placement import Placement
from longspan.models.source import Source
from longspan.models.stored import Box, StoredWeights, unfitting
from longspan.options.schema import BuildOptions
from longspan.utils.errors import Refused

_FP8_SCALES, _MXFP4_CODES, _MXFP4_SCALES = "_scale_inv", "_blocks", "_scales"  # suffixes of a weight's key


def _path_of(name: str) -> str:
    """The path of the `QuantisedTensor` that stands for the parameter `name`."""
    return ".quantised.".join(name.rsplit(".", 1))


class CompactWeights(StoredWeights):
    """A `StoredWeights` that can also read the parts (codes and scales) of a `QuantisedTensor`.

    Any other tensor is returned dequantised, whatever its format in the checkpoint.
    """

    def __init__(
        self, name: str, model: PreTrainedModel, source: Source, options: BuildOptions, placement: Placement
    ) -> None:
        """`model` comes from `hollow_model`. Each weight of it that stays quantised becomes a `QuantisedTensor`."""
        self._saved, self._placement = quantisation(source.config), placement
        self._parts: dict[str, Tensor] = {}  # the unread parts of the quantised tensor that is being loaded
        super().__init__(name, model, source)
        quantise_parameters(model, held_formats(model, source.config, options, self._format_of))
        self._tensors = {path: x for path, x in model.named_modules() if isinstance(x, QuantisedTensor)}

    def read(self, name: str, shape: torch.Size | None = None, box: Box = ()) -> Tensor:
        path = name.rpartition(".")[0]
        if path not in self._tensors:
            return super().read(name, shape, box)
        if name not in self._parts:
            parts = self._parts_of(".".join(path.rsplit(".quantised.", 1)), self._tensors[path])
            self._parts = {f"{path}.{part}": flat_bytes(x) for part, x in parts.items()}
        part = self._parts.pop(name)
        if shape not in (None, part.shape):
            raise unfitting(self._name, [name])
        return part[box]

    def stays_quantised(self, name: str) -> bool:
        return _path_of(name) in self._tensors

    def dequantised(self, name: str) -> Tensor:
        """The values with which the model computes, for a parameter that `stays_quantised`."""
        tensor = self._tensors[_path_of(name)]
        parts = {part: flat_bytes(x).view(tensor.count, -1) for part, x in self._parts_of(name, tensor).items()}
        return decode(tensor.kind, parts, tensor.shape, tensor.dtype).contiguous()

    def _keys(self) -> set[str]:
        """The keys of the weights, without those of scales. MXFP4's `x_blocks` and `x_scales` count as one key, `x`."""
        keys = {key for key in self._files if not key.endswith((_FP8_SCALES, "activation_scale", "input_scale"))}
        for key in [x.removesuffix(_MXFP4_CODES) for x in keys if x.endswith(_MXFP4_CODES)]:
            if key + _MXFP4_SCALES in keys:
                keys = keys - {key + _MXFP4_CODES, key + _MXFP4_SCALES} | {key}
        return keys

    def _value(self, key: str) -> Tensor:
        kind: Format
        if key not in self._files:
            kind, parts = Mxfp4(), self._mxfp4_parts(key)
            count, columns, blocks = parts["scales"].shape
            shape = torch.Size([count, blocks * Mxfp4.block, columns])
        elif self._is_fp8(key):
            numbers, scales = self._mapped(key), self._fp8_scales(key)
            kind = fp8 = fp8_format(self._saved, *numbers.shape[-2:])
            shape, parts = numbers.shape, fp8.parts(numbers, scales)
        else:
            return self._mapped(key)
        rows = {name: flat_bytes(x).view(shape[:-2].numel(), -1) for name, x in parts.items()}
        return decode(kind, rows, shape, self._placement.dtype).contiguous()

    def _format_of(self, name: str, shape: torch.Size) -> Format | None:
        """The format in which the checkpoint stores parameter `name`, or None if it is stored unquantised.

        Also None if the parameter is joined from several stored matrices and the join would cut through an FP8 block.
        """
        sources = self._sources.get(name, [])
        if not sources:
            return None
        _, key, pattern = sources[0]
        if key not in self._files and not pattern:
            return Mxfp4()
        if not all(each + _FP8_SCALES in self._files for _, each, _ in sources):
            return None
        stored = self._mapped(key).shape
        kind = fp8_format(self._saved, *stored[-2:])
        if stored[-2:] == shape[-2:] and not pattern:
            return kind
        operations = self._converters[pattern].operations if pattern else []
        only_joins = all(type(x) in (loading.MergeModulelist, loading.Concatenate) for x in operations)
        sides = zip(stored[-2:], shape[-2:], kind.block, strict=True)
        return kind if only_joins and all(own == whole or own % block == 0 for own, whole, block in sides) else None

    def _parts_of(self, name: str, tensor: QuantisedTensor) -> dict[str, Tensor]:
        kind, (rows, columns) = tensor.kind, tensor.shape[-2:]
        if isinstance(kind, Bnb4bit):
            stack = super().read(name, tensor.shape).reshape(-1, rows, columns)
            each = [kind.encode(matrix.to(self._placement.device, tensor.dtype)) for matrix in stack]
            return {part: torch.stack([parts[part] for parts in each]) for part in each[0]}
        if isinstance(kind, BlockFp8):
            scales = self._joined(name, self._fp8_scales)
            numbers = self._joined(name, lambda key: self._mapped(key).view(torch.uint8))
            if numbers.shape != tensor.shape:
                raise unfitting(self._name, [name])
            return kind.parts(numbers, scales)
        parts = self._mxfp4_parts(self._sources[name][0][1])
        if parts["scales"].shape != (tensor.count, columns, rows // Mxfp4.block):
            raise unfitting(self._name, [name])
        return parts

    def _mxfp4_parts(self, key: str) -> dict[str, Tensor]:
        codes, scales = self._mapped(key + _MXFP4_CODES), self._mapped(key + _MXFP4_SCALES)
        are_bytes = codes.dtype == scales.dtype == torch.uint8
        if not are_bytes or scales.ndim != 3 or codes.shape != (*scales.shape, Mxfp4.block // 2):
            raise self._unknown(key, "its blocks and scales are not MXFP4's")
        return {"codes": codes, "scales": scales}

    def _is_fp8(self, key: str) -> bool:
        """Whether the tensor `key` is stored in FP8.

        True even if its scales are missing, so that it is refused. A plain cast would give wrong weights.
        """
        if not self._saved:
            return False
        dtype = self._mapped(key).dtype
        return key + _FP8_SCALES in self._files or (dtype.itemsize == 1 and dtype != torch.bool)

    def _fp8_scales(self, key: str) -> Tensor:
        """The scales of the FP8 tensor `key`, one for each block: [..., blocks down, blocks across]."""
        numbers = self._mapped(key)
        if numbers.dtype != torch.float8_e4m3fn or numbers.ndim not in (2, 3):
            raise self._unknown(key, f"it is {numbers.dtype}, and not a matrix in E4M3")
        if key + _FP8_SCALES not in self._files:
            raise self._unknown(key, f"there is no {key}{_FP8_SCALES}")
        scales, kind = self._mapped(key + _FP8_SCALES), fp8_format(self._saved, *numbers.shape[-2:])
        grid = (*numbers.shape[:-2], *kind.grid(*numbers.shape[-2:]))
        if scales.shape != grid and not (grid[-2:] == (1, 1) and scales.numel() == numbers.shape[:-2].numel()):
            raise self._unknown(key, f"it has {tuple(scales.shape)} scales, and config.json's block size needs {grid}")
        return (scales if scales.dtype == torch.uint8 else scales.float()).reshape(grid)

    def _unknown(self, key: str, why: str) -> Refused:
        return Refused(f"Cannot dequantise {key} of {self._name}: {why}. Use a copy of the model in bf16.")
