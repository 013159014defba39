"""Merges an adapter into its base model one layer at a time, so that the model is never in memory as a whole.

PEFT loads the adapter into a hollow model, whose parameters take no memory. Each layer's weights are then read, merged
by PEFT's own code, written and dropped.
"""

import math
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from longspan.engine.hf.structure import text_config
from longspan.evaluation.trained import Trained
from longspan.models.as_trained import WeightsAsTrained
from longspan.models.divide import hollow_model, load_buffers, untie_if_stored_apart
from longspan.models.lora import is_plain_lora, load_adapter, whole_tensors
from longspan.models.saving import WeightWriter, layer_of
from longspan.models.stored import weight_files
from longspan.runs.stored import read_checkpoint_json
from longspan.utils.errors import Failed, Refused, first_line

_UNMERGEABLE = {  # a key in adapter_config.json -> why such an adapter cannot be merged
    "alora_invocation_tokens": "acts only after certain tokens (aLoRA)",
    "layer_replication": "adds layers to its base",
    "num_virtual_tokens": "is a learned prompt",
}


def check_mergeable(adapter: Path) -> None:
    config = read_checkpoint_json(adapter / "adapter_config.json")
    for reason in (reason for key, reason in _UNMERGEABLE.items() if config.get(key)):
        raise _unmergeable(adapter, f"it {reason}")


def _unmergeable(adapter: Path | None, cause: str) -> Refused:
    return Refused(
        f"The adapter in {adapter} cannot be merged: {cause}. "
        "Load it with PEFT, or push it as it is with --merge_lora false --push_to_hub true."
    )


class Merger:
    """Each update is added in fp32, to exactly the weights that the adapter was trained on, and is rounded once."""

    def __init__(self, trained: Trained, weights: WeightsAsTrained, dtype: torch.dtype) -> None:
        self._trained, self._weights = trained, weights
        source, trusts = trained.blueprint.source, trained.options.trust_remote_code
        self.model: PreTrainedModel = hollow_model(source.name, source, dtype=dtype, trust_remote_code=trusts)
        untie_if_stored_apart(self.model, weights.stored)
        load_buffers(self.model, weights.stored, torch.device("cpu"))
        self._dtypes = {name: x.dtype for name, x in self.model.state_dict().items()}
        self._unread = {x: name for name, x in self.model.named_parameters()}
        self._ties: dict[str, str] = dict(self.model.all_tied_weights_keys)
        self._wrapped = self._adapt(trained.adapter) if trained.adapter else []

    def write(self, folder: Path) -> Iterator[float]:
        """Write the merged weights, in about as many files as the base has. Yields the share that is done."""
        source, layers = self._trained.blueprint.source, dict[str, list[str]]()
        for name in self._dtypes:
            layers.setdefault(layer_of(self._ties.get(name, name)), []).append(name)
        size = sum(self._weights.hollow[name].numel() * dtype.itemsize for name, dtype in self._dtypes.items())
        writer = WeightWriter(
            folder, self._weights.model, math.ceil(size / len(weight_files(source.name, source.revision)))
        )
        for done, names in enumerate(layers.values()):
            yield done / len(layers)
            writer.add(self._merged(names))
        writer.close()

    def _adapt(self, adapter: Path) -> list[str]:
        """Load the adapter. Returns the paths of the modules that PEFT has wrapped, without those inside others."""
        if not is_plain_lora(adapter):  # such as PiSSA, whose initialisation reads and changes the base's weights
            for parameter, name in self._unread.items():
                parameter.data = self._weights.read(name).to(parameter.dtype, copy=True)
            self._unread = {}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`lora_bias=True` was passed")  # merging raises an error for this
            adapted = load_adapter(self.model, self._trained.options, trains=False, in_fp32=True).eval()
        if not isinstance(adapted.base_model, BaseTuner):
            raise _unmergeable(adapter, "it does not consist of updates to the weights")
        for name in whole_tensors(adapted):
            self._unread.pop(adapted.get_parameter(name), None)
        paths = [
            path for path, x in self.model.named_modules() if isinstance(x, BaseTunerLayer | AuxiliaryTrainingWrapper)
        ]
        outermost: list[str] = []
        for path in paths:  # a module comes just before those inside it
            if not (outermost and path.startswith(f"{outermost[-1]}.")):
                outermost.append(path)
        return outermost

    @torch.no_grad()
    def _merged(self, names: list[str]) -> dict[str, Tensor]:
        """The final values of the tensors `names`, which the model then no longer holds."""
        tensors, read = dict[str, Tensor](), dict[str, Tensor]()
        for name in names:
            for path in [x for x in self._wrapped if name.startswith(f"{x}.")]:
                self._wrapped.remove(path)
                self._unwrap(path)
            owner, _, attribute = name.rpartition(".")
            held = getattr(module := self.model.get_submodule(owner), attribute)
            if (stored := self._unread.get(held)) and stored not in read:  # a tied matrix is read once
                read[stored] = self._weights.read(stored).to(self._dtypes[name])
            tensors[name] = read[stored] if stored else held.detach().to(self._dtypes[name])
            setattr(module, attribute, None)
        for target in self._ties.keys() & tensors.keys():
            if torch.equal(tensors[target], tensors[self._ties[target]]):
                del tensors[target]
            else:
                self.model.config.tie_word_embeddings = text_config(self.model).tie_word_embeddings = False
        if not all(_is_finite(x) for x in tensors.values()):
            raise Failed("The merged weights are not finite. Use an earlier checkpoint, or --torch_dtype float32.")
        return tensors

    def _unwrap(self, path: str) -> None:
        """Replace one of PEFT's wrappers by the module inside it, with the update merged in."""
        wrapper = self.model.get_submodule(path)
        inner = [x.get_base_layer() for x in wrapper.modules() if isinstance(x, BaseTunerLayer)]
        for module in dict.fromkeys(inner):
            for name, held in list(module.named_parameters(recurse=False)):  # a copy, as the matrix may be tied
                value = self._weights.read(self._unread[held]) if held in self._unread else held
                setattr(module, name, nn.Parameter(value.to(torch.float32, copy=True)))
        try:
            if hasattr(wrapper, "unload_and_optionally_merge_module"):
                plain = wrapper.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
            else:
                wrapper.merge()
                plain = wrapper.get_base_layer()
        except (RuntimeError, ValueError, AttributeError, NotImplementedError) as error:
            raise _unmergeable(self._trained.adapter, first_line(error)) from error
        self.model.set_submodule(path, plain)


def _is_finite(x: Tensor) -> bool:
    """Unlike `isfinite`, this needs no temporary tensor of the same size."""
    return not (x.is_floating_point() and x.numel()) or all(map(math.isfinite, x.aminmax()))
