"""Which parts of a vision-language model are trained besides its language model: the tower, the aligner, or neither."""

from collections.abc import Iterable

from torch import nn
from transformers import PreTrainedModel

from longspan.batch.visual import Visual
from longspan.engine.hf.structure import text_parameters
from longspan.engine.hf.vision import has_tower, vision_parts
from longspan.engine.selfcheck.images import check_visuals
from longspan.options.images import TowerOptions
from longspan.options.schema import BuildOptions, WorkloadOptions
from longspan.utils.errors import Refused


def _unfrozen(model: PreTrainedModel, options: TowerOptions) -> dict[str, set[nn.Parameter]]:
    """Return the parameters of each part that is to be trained, by the flag that asks for it."""
    if options.freeze_vit and options.freeze_aligner:
        return {}
    tower, aligner = vision_parts(model) if has_tower(model) else (set(), set())
    parts = {"freeze_vit": tower, "freeze_aligner": aligner}
    return {flag: part for flag, part in parts.items() if not getattr(options, flag)}


def tunable_parameters(model: PreTrainedModel, options: TowerOptions) -> set[nn.Parameter]:
    """The parameters that full tuning trains, and whose modules LoRA may adapt."""
    return text_parameters(model).union(*_unfrozen(model, options).values())


def describe_parts(model: PreTrainedModel) -> str:
    """Say which parts train. An adapter from --adapters or --modules_to_save can train one without a flag."""
    parts = zip(("vision tower", "aligner"), vision_parts(model), strict=True)
    return ", ".join(
        f"{name} {'trained' if any(x.requires_grad for x in own) else 'frozen'}" for name, own in parts if own
    )


def check_unfrozen(model: PreTrainedModel, options: BuildOptions) -> None:
    """Refuse a flag that asks to train a part in which nothing would be trained. `model` has its adapters."""
    for flag, part in _unfrozen(model, options).items():
        if not part:
            raise Refused(f"--{flag} false has nothing to train, because the model has no such part. Leave it out.")
        if not any(parameter.requires_grad for parameter in part):
            remedy = "Name its modules in --target_modules or --modules_to_save"
            if options.adapters:
                remedy = "Merge the adapter with `longspan export`, and give the result as --model"
            raise Refused(f"--{flag} false has nothing to train, because the adapter leaves that part out. {remedy}.")


def check_reads(model: PreTrainedModel, options: WorkloadOptions, visuals: Iterable[Visual]) -> None:
    """Refuse data whose images the model would not train on exactly, or that has none for an unfrozen tower."""
    if not (kinds := {visual.kind for visual in visuals}):
        for flag in _unfrozen(model, options):
            raise Refused(
                f"--{flag} false has nothing to learn from, because no row has an image. "
                "Leave it out, or add --read_pdf pages if the rows name PDFs."
            )
    for kind in sorted(kinds) if options.is_tiled else ():
        check_visuals(model, kind, generates=options.objective.samples)
