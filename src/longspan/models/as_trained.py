"""Reads a model's weights one at a time, with the values that a run computed with: quantised, then dequantised."""

from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

from longspan.engine.hf.quantised import from_4_bits
from longspan.engine.hf.structure import head_of
from longspan.engine.hf.support import DEQUANTISED, quantisation
from longspan.models.compact import is_compact
from longspan.models.compact_weights import CompactWeights
from longspan.models.divide import hollow_model, stored_name, untie_if_stored_apart
from longspan.models.placement import Placement
from longspan.models.quantise import unquantised_linears
from longspan.models.source import Source
from longspan.models.stored import StoredWeights, unfitting
from longspan.options.schema import BuildOptions
from longspan.utils.errors import Refused


def can_be_read(source: Source) -> bool:
    return quantisation(source.config).get("quant_method") in (None, "bitsandbytes", *DEQUANTISED)


class WeightsAsTrained:
    def __init__(self, name: str, source: Source, options: BuildOptions, dtype: torch.dtype) -> None:
        """`name` is the folder or hub id to read. `dtype` is the one in which the run loaded the model."""
        method = quantisation(source.config).get("quant_method")
        if not can_be_read(source):
            raise Refused(f"Cannot dequantise the {method} weights of {name}. Give its unquantised version as --model.")
        self._name, self._options = name, options.updated(engine="tiled")  # which reads FP8 and MXFP4 itself
        self.model = model = hollow_model(name, source, dtype=dtype, trust_remote_code=options.trust_remote_code)
        self.hollow: dict[str, Tensor] = model.state_dict()  # only the shapes and dtypes mean anything
        self._is_transposed = {f"{path}.weight" for path, x in model.named_modules() if isinstance(x, Conv1D)}
        self._rounds = False
        if is_compact(model, source.config, self._options):
            placement = Placement(torch.device("cpu"), "", dtype, "")
            self.stored: StoredWeights = CompactWeights(name, model, source, self._options, placement)
        elif method:
            self.stored = _BitsAndBytesWeights(name, model, source)
        else:
            self.stored, self._rounds = StoredWeights(name, model, source), bool(options.quant_bits)
        untie_if_stored_apart(model, self.stored)

    def read(self, name: str) -> Tensor:
        like = self.hollow[name]
        if isinstance(self.stored, CompactWeights) and self.stored.stays_quantised(name):
            return self.stored.dequantised(name)
        if name in self._is_transposed and isinstance(self.stored, _BitsAndBytesWeights):
            return self.stored.read(name, like.t().shape).t().to(like.dtype)  # bitsandbytes stores it as a Linear's
        value = self.stored.read(stored_name(self.model, name, self.stored), like.shape).to(like.dtype)
        if not (self._rounds and name in self._quantised):
            return value
        return self._rounded(value.t()).t() if name in self._is_transposed else self._rounded(value)

    def ends(self) -> list[str]:
        """The paths of the input embedding and of the output head."""
        paths = {module: path for path, module in self.model.named_modules()}
        return [paths[self.model.get_input_embeddings()], paths[head_of(self.model)]]

    def head(self) -> Tensor:
        """The output head's matrix as it is stored, which is a view of the file and no copy."""
        return self.stored.read(stored_name(self.model, f"{self.ends()[1]}.weight", self.stored))

    @cached_property
    def _quantised(self) -> set[str]:
        """The matrices that `from_pretrained` quantises, given `loading_arguments`."""
        skipped = [*unquantised_linears(self.model), *(self.model._keep_in_fp32_modules or ())]
        linear = (path for path, x in self.model.named_modules() if type(x) is nn.Linear or isinstance(x, Conv1D))
        return {f"{path}.weight" for path in linear if should_convert_module(path, skipped)}

    def _rounded(self, matrix: Tensor) -> Tensor:
        from bitsandbytes.functional import int8_vectorwise_quant, quantize_4bit

        if self._options.quant_bits == 8:
            codes, scales, _ = int8_vectorwise_quant(matrix.contiguous().half())
            return _from_8_bits(codes, scales).to(matrix.dtype)
        kind, is_nested = self._options.bnb_4bit_quant_type, self._options.bnb_4bit_use_double_quant
        return from_4_bits(*quantize_4bit(matrix.contiguous(), compress_statistics=is_nested, quant_type=kind))


class _BitsAndBytesWeights(StoredWeights):
    """A checkpoint that was saved in bitsandbytes' 4 or 8 bits, read as if it were unquantised."""

    def _keys(self) -> Iterable[str]:
        return [key for key in self._files if ".weight." not in key and not key.endswith((".SCB", ".weight_format"))]

    def _value(self, key: str) -> Tensor:
        from bitsandbytes.functional import QuantState

        codes, scales = self._mapped(key), f"{key.removesuffix('weight')}SCB"
        if scales in self._files:
            return _from_8_bits(codes, self._mapped(scales))
        if state := self._beside(key):
            return from_4_bits(codes.view(torch.uint8), QuantState.from_dict(state, codes.device))
        if key.endswith("weight") and not codes.is_floating_point():  # its scales are missing
            raise unfitting(self._name, [scales])
        return codes


def _from_8_bits(codes: Tensor, scales: Tensor) -> Tensor:
    return codes.float().mul_(scales[:, None] / 127)
