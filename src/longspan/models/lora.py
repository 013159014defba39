"""LoRA through PEFT."""

import dataclasses
import re
import warnings
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model, set_peft_model_state_dict
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from longspan.engine.hf.dequantising import adapting
from longspan.engine.hf.structure import has_stacked_experts, head_of, is_classifier, text_parameters
from longspan.models.adapter_files import AdapterFiles, base_name
from longspan.models.tower import tunable_parameters
from longspan.options.schema import BuildOptions
from longspan.runs.stored import read_checkpoint_json
from longspan.utils.errors import Refused, first_line
from longspan.utils.text import did_you_mean, some

# With `save_embedding_layers`, PEFT 0.22 saves some tensors a second time, under keys that it does not load.
_REPEATED = r"(modules_to_save\.(weight|bias)|trainable_tokens_delta)"
_MAMBA = "nemotron_h", "falcon_h1", "mamba", "mamba2", "falcon_mamba"  # as PEFT lists them


def add_lora(model: PreTrainedModel, options: BuildOptions, revision: str | None = None) -> PeftModel:
    """Add new LoRA adapters to `model`, in the model's dtype. The optimizer keeps fp32 copies of them.

    `revision` is recorded in the adapter's configuration as the base model's revision.
    """
    with adapting(model, reads_matrices=options.use_dora):
        return _add_lora(model, options, revision)


def _add_lora(model: PreTrainedModel, options: BuildOptions, revision: str | None) -> PeftModel:
    dtype = model.dtype
    targets = [name for name in options.target_modules if name != "all-linear"]
    _check_names(model, "target_modules", targets)
    _check_names(model, "target_parameters", options.target_parameters)
    _check_names(model, "modules_to_save", options.modules_to_save)
    head, tuned = head_of(model), tunable_parameters(model, options)
    if "all-linear" in options.target_modules:
        linear = (
            name
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear | Conv1D) and module is not head and next(module.parameters()) in tuned
            if not _is_passed_over(model, name) and not _is_router(module)
        )
        has_stacks = has_stacked_experts(model)
        targets += sorted({_ending(name, has_stacks) for name in linear})
    for name, module in model.named_modules():
        if _is_router(module) and _is_named(name, targets):
            raise Refused(
                f"PEFT cannot adapt {name}, which also chooses the experts. Leave it out of --target_modules."
            )
    # A vision tower's modules can have names that end like the targets' (q_proj, for example). Exclude those that are
    # frozen, and those that only wrap a linear layer, as Gemma 4's do.
    text = text_parameters(model)
    named = {name: set(x.parameters()) for name, x in model.named_modules() if _is_named(name, targets)}
    excluded = sorted(
        name
        for name, own in named.items()
        if own and own.isdisjoint(text) and (own.isdisjoint(tuned) or [*model.get_submodule(name).children()])
    )
    config = LoraConfig(
        task_type=_task_type(model),
        revision=revision,
        r=options.lora_rank,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        target_modules=targets,
        modules_to_save=list(options.modules_to_save) or None,
        exclude_modules=excluded or None,
        target_parameters=options.target_parameters or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        use_rslora=options.use_rslora,
        use_dora=options.use_dora,
    )
    try:
        adapted = get_peft_model(model, config, autocast_adapter_dtype=False)
    except (TypeError, ValueError) as error:
        raise Refused(
            f"PEFT refused: {first_line(error)}. Change --target_modules, --modules_to_save or --lora_dropout."
        ) from error
    for parameter in (x for x in adapted.parameters() if x.requires_grad):
        parameter.data = parameter.data.to(dtype)  # on 8-bit layers and on the meta device PEFT leaves them in fp32
    return adapted


def _task_type(model: PreTrainedModel) -> str:
    """With SEQ_CLS, PEFT trains the `score` head in full and saves it with the adapter."""
    return "SEQ_CLS" if is_classifier(model) else "CAUSAL_LM"


def _is_named(path: str, names: list[str]) -> bool:
    """Whether the dotted `path` ends in one of `names`, which is how PEFT matches target modules."""
    return any(f".{path}".endswith(f".{name}") for name in names)


def _ending(name: str, has_stacks: bool) -> str:
    """The end of a module's name to give PEFT as a target: its last part, or the last two where one is ambiguous.

    PEFT would match a bare gate_proj, up_proj or down_proj to stacked experts too, and a bare number to a whole layer.
    """
    parts = name.split(".")
    return ".".join(parts[-2:]) if has_stacks or parts[-1].isdigit() else parts[-1]


def _is_passed_over(model: PreTrainedModel, name: str) -> bool:
    """Whether `all-linear` skips this module: a sparse attention's indexer, or Mamba's out_proj.

    No gradient reaches an indexer. PEFT refuses out_proj, because a fused Mamba kernel reads its weight directly.
    """
    parts = name.split(".")
    return "indexer" in parts or (parts[-1] == "out_proj" and model.config.model_type in _MAMBA)


def _is_router(module: nn.Module) -> bool:
    """Whether `module` is an MoE router that subclasses nn.Linear but returns several tensors (Llama 4, Phi-MoE)."""
    return isinstance(module, nn.Linear) and type(module).__name__.endswith("Router")


def load_adapter(
    model: PreTrainedModel, options: BuildOptions, trains: bool = True, in_fp32: bool = False
) -> PeftModel:
    """Load the adapter `options.adapters` onto `model`, in the model's dtype unless `in_fp32`.

    On the meta device, the adapter's layers are added but its weights are not read.
    """
    folder, dtype = str(options.adapters), model.dtype
    if trains:
        check_plain_lora(folder, "--adapters")
    files = AdapterFiles(folder, model)
    replaced = set(map(base_name, files.tensors))
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in replaced and 0 in parameter.stride():  # it is hollow, and PEFT will copy values into it
            parameter.data = torch.empty_like(parameter, memory_format=torch.contiguous_format)
    try:
        with adapting(model), warnings.catch_warnings():
            # PEFT would leave missing weights at zero, and drop unexpected ones.
            warnings.filterwarnings("error", "Found (missing|unexpected) adapter keys")
            warnings.filterwarnings("ignore", rf"Found unexpected adapter keys: \[('[^']*{_REPEATED}'(, )?)+\]")
            if trains or options.is_divided:
                adapted = _load_lora(model, files, options)
            else:  # any kind of adapter. It is read through the CPU, or every rank would read it onto GPU 0
                adapted = PeftModel.from_pretrained(
                    model,
                    folder,
                    config=files.config(),
                    key_mapping=files.key_mapping or None,
                    autocast_adapter_dtype=in_fp32,
                    torch_device="cpu",
                )
    except (OSError, SafetensorError, ValueError, TypeError, KeyError, RuntimeError, UserWarning) as error:
        cause = re.sub(r"^Error\(s\) in loading state_dict.*\s*", "", str(error)).strip().partition("\n")[0]
        raise Refused(
            f"The adapter in {folder} does not load into {model.name_or_path}: {cause[:300].rstrip('.')}. "
            "If it was trained on another model, give that one as --model."
        ) from error
    own = dict(adapted.named_parameters(remove_duplicate=False))
    vars(adapted)["_whole_tensors"] = {key: x for key, x in files.tensors.items() if key in own}
    for name, parameter in adapted.named_parameters():
        if (parameter.requires_grad or ".lora_" in name) and not in_fp32:
            parameter.data = parameter.data.to(dtype)
    return adapted


def whole_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The base model's tensors that a loaded adapter has replaced, such as resized embeddings, by their names."""
    return vars(model).get("_whole_tensors", {})


def is_plain_lora(folder: str | Path) -> bool:
    config = read_checkpoint_json(Path(folder, "adapter_config.json"))
    return config.get("peft_type") == "LORA" and config.get("init_lora_weights", True) in (True, False, "gaussian")


def check_plain_lora(folder: str, flag: str) -> None:
    """Refuse an adapter that training cannot start from or compare with, such as prompt tuning or PiSSA."""
    if not is_plain_lora(folder):
        raise Refused(
            f"{flag} {folder} is not a LoRA, or its initialisation changes the base model's weights. "
            f"Merge it with `longspan export`, and give the result as {flag.replace('adapters', 'model')}."
        )


def _load_lora(model: PreTrainedModel, files: AdapterFiles, options: BuildOptions) -> PeftModel:
    own: dict[str, object] = {"inference_mode": False, "lora_dropout": options.lora_dropout}
    own |= {"base_model_name_or_path": None, "revision": options.model_revision, "task_type": _task_type(model)}
    config = dataclasses.replace(files.config(), **own)
    adapted = get_peft_model(model, config, autocast_adapter_dtype=False)
    vars(adapted)["_tied_transposes"] = _set_apart_transposes(adapted)
    if not next(model.parameters()).is_meta:
        report = set_peft_model_state_dict(adapted, files.tensors)
        unexpected = [key for key in report.unexpected_keys if not re.search(f"{_REPEATED}$", key)]
        if unmatched := [key for key in report.missing_keys if ".lora_" in key] + unexpected:
            raise ValueError(f"the adapter and the model differ in {some(unmatched)}")
    return adapted


def _set_apart_transposes(adapted: PeftModel) -> dict[str, str]:
    """Give separate memory to each adapter matrix that is a transposed view of another. Return {view: original}.

    With PEFT's `ensure_weight_tying`, the head's adapter is such a view of the embedding's adapter. The sharing would
    not survive a cast or a move, and cannot be saved. The optimizer keeps the copies equal instead.
    """
    owners: dict[object, str] = {}
    transposes = {}
    for name, parameter in adapted.named_parameters():
        if parameter.requires_grad and (owner := owners.setdefault(parameter.untyped_storage(), name)) != name:
            transposes[name] = owner
    for parameter in map(adapted.get_parameter, transposes):
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    return transposes


def tied_transposes(model: nn.Module) -> dict[str, str]:
    """Map the name of each trained parameter that is tied to another's transpose to the name of that other one."""
    return vars(model).get("_tied_transposes", {})


def _check_names(model: PreTrainedModel, flag: str, names: list[str]) -> None:
    """Refuse a name that matches nothing in the model. PEFT ignores a misspelt name as long as another name matches."""
    named = model.named_parameters() if flag == "target_parameters" else model.named_modules()
    paths = [path for path, _ in named]
    for name in names:
        if not any(_is_named(path, [name]) for path in paths):
            endings = sorted({path.rpartition(".")[2] for path in paths if path and not path[-1].isdigit()})
            remedy = did_you_mean(name, endings) or f" It has {some(endings, 30)}."
            raise Refused(f"--{flag}: the model has no module {name!r}.{remedy}")
