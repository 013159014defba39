"""What a tuned model's folder takes over from its base model, besides the weights that transformers loads."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants, snapshot_download
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME, cached_file

from longspan.models.as_trained import WeightsAsTrained
from longspan.models.saving import CODE, COMPANIONS, add_unloaded, copy_companions, save_settings, set_image_size
from longspan.models.source import Source
from longspan.models.stored import written_config
from longspan.models.tokenizer_files import PROCESSOR_TEMPLATE, TOKENIZER_FILES, save_processor_template, save_tokenizer
from longspan.utils.errors import first_line
from longspan.utils.notices import notify
from longspan.utils.terminal import without_progress_bars


@dataclass(frozen=True)
class Heritage:
    source: Source
    base: Path  # the folder with the base model's small files
    config: dict[str, Any]  # the content of its config.json
    unloaded: dict[str, Tensor]  # its tensors that transformers does not load
    image_size: dict[str, int] | None  # the image processor's `size` in training, if that differs from the base's

    @classmethod
    def of(cls, source: Source, weights: WeightsAsTrained, image_size: dict[str, int] | None) -> "Heritage":
        config = written_config(source.name, source.revision)
        return cls(source, _fetch_small_files(source), config, weights.stored.unloaded(), image_size)

    def complete(self, folder: Path, model: PreTrainedModel, dtype: torch.dtype) -> None:
        """Write all else into a folder that has the weights of `model`."""
        add_unloaded(folder, self.unloaded)
        save_settings(model, dtype, self.config, folder)
        if self.source.tokenizer is not None:
            save_tokenizer(self.source.tokenizer, folder, self.source.own_tokenizer or self.base)
            save_processor_template(self.source.tokenizer, self.base, folder)
        copy_companions(self.base, folder)
        if self.image_size:
            set_image_size(folder, self.image_size)


def _fetch_small_files(source: Source) -> Path:
    if source.revision and not constants.HF_HUB_OFFLINE:
        wanted = [*COMPANIONS, CODE, *TOKENIZER_FILES, PROCESSOR_TEMPLATE]
        try:
            with without_progress_bars():
                snapshot_download(source.name, revision=source.revision, allow_patterns=wanted, ignore_patterns="*/*")
        except Exception as error:  # huggingface_hub's errors and its HTTP library's have no common base class
            notify(
                f"The files of {source.name} could not be listed ({first_line(error)}). "
                "Its licence and processor files are copied only if they are in the cache."
            )
    return Path(cached_file(source.name, CONFIG_NAME, revision=source.revision)).parent
