"""Reads an export back with stock transformers, before it gets its name."""

from pathlib import Path

from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig
from transformers.utils import logging

from longspan.models.saving import CHANGEABLE, rope_of
from longspan.models.source import Source
from longspan.utils.errors import Failed, first_line
from longspan.utils.terminal import without_progress_bars
from longspan.utils.text import some

_SAMPLE = "The lease of 12 März 2024 costs $3,700.\n\n  It's 租约."


def check_export(folder: Path, source: Source, config: PreTrainedConfig, trusts_code: bool) -> None:
    """Fail unless `folder` loads with the settings of `config`, the tokenizer of `source` and every tensor."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()  # or it would list the tensors that were carried over unloaded
    try:
        fault = _find_fault(folder, source, config, trusts_code)
    except Exception as error:  # a damaged file surfaces as whatever its parser raises
        fault = first_line(error)
    finally:
        logging.set_verbosity(level)
    if fault:
        raise Failed(
            f"transformers does not load the export as it was written, so it is not kept: {fault}. "
            "The checkpoint is unchanged. Use the versions in constraints.txt."
        )


def _find_fault(folder: Path, source: Source, config: PreTrainedConfig, trusts_code: bool) -> str | None:
    loaded = AutoConfig.from_pretrained(folder, trust_remote_code=trusts_code)
    found, wanted = (x.get_text_config(decoder=True) for x in (loaded, config))
    for key in CHANGEABLE:
        if getattr(found, key, None) != getattr(wanted, key, None):
            return f"{key} is read as {getattr(found, key, None)}"
    if source.is_classifier and loaded.id2label != config.id2label:
        return f"the classes are read as {loaded.id2label}"
    if rope_of(found) != rope_of(wanted):
        return f"the RoPE parameters are read as {rope_of(found)}"
    if (ours := source.tokenizer) is not None:
        theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts_code)
        text = _SAMPLE + "".join(ours.get_added_vocab())
        if theirs(text, verbose=False).input_ids != ours(text, verbose=False).input_ids:
            return "the tokenizer gives other tokens"
        if (theirs.chat_template or None) != (ours.chat_template or None):
            return "the tokenizer has another chat template"
    with without_progress_bars():  # on the meta device, only the files' headers are read
        _, report = source.auto_class.from_pretrained(
            folder,
            device_map="meta",
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            use_kernels=False,
            attn_implementation="eager",
            trust_remote_code=trusts_code,
        )
    lacking = sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})
    return f"it does not find {some(lacking)}" if lacking else None
