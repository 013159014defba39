"""The flags and the documented names of the last release. `record_interface.py` wrote `interface.json`."""

import json
from importlib import import_module
from pathlib import Path

import longspan
from longspan.options import swift
from longspan.options.commands import COMMANDS
from longspan.options.help import flags_of
from longspan.options.kinds import FIELDS, forms
from longspan.options.online import OnlineOptions

RELEASED = json.loads(Path(__file__).with_name("interface.json").read_text())
ADDED_FLAGS = {"gpu", "judge_model", "metrics", "split_by", "to_ollama", "to_gguf", "llama_cpp_dir", "keep_inputs"}
ADDED_FLAGS |= {"full_samples", "ignore_unused_text", "media_dir", "num_return_sequences", *OnlineOptions.model_fields}
ADDED_FLAGS |= {"center_rewards_coefficient", "class_names", "num_labels", "problem_type", "task_type"}
ADDED_FLAGS |= {"overlap_groups"}
ADDED_FLAGS |= {"freeze_aligner", "freeze_vit", "max_pixels", "read_pdf", "video_fps", "video_max_frames"}
NO_LONGER_REFUSED = {"advantage_*", "reward_*", "teacher_*"}  # some of these flags now work
CHANGED_DEFAULTS = {"group_by_prefix": "auto", "hub_private_repo": None}  # CHANGELOG.md has each


def test_every_flag_is_there_with_its_values_and_default_and_new_ones_are_listed():
    assert FIELDS.keys() == RELEASED["flags"].keys() | ADDED_FLAGS
    for name, (released_forms, default) in RELEASED["flags"].items():
        assert set(released_forms) <= set(forms(name)), name
        assert FIELDS[name].default == CHANGED_DEFAULTS.get(name, default), name
    for command, flags in RELEASED["commands"].items():
        assert set(flags) <= set(flags_of(COMMANDS[command].options)), command
    known = {*swift.ALIASES, *swift.IGNORED, *swift.FIXED, *swift.SWITCHES, *FIELDS}
    assert set(RELEASED["translated"]) - known == NO_LONGER_REFUSED


def test_the_names_that_the_manual_shows_are_there():
    functions = "prepare unprepare token_logprobs share_batches sft pt rlhf plan data verify evaluate infer load export"
    for name in [*functions.split(), "web_ui", "LoadedModel", "Reply", "Refused", "Failed"]:
        assert callable(getattr(longspan, name)), name
    assert callable(import_module("longspan.parallel").UlyssesMultiheadAttention)
