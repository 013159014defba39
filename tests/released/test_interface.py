"""All that the first release let a program use: its flags, module paths, names and arguments."""

import inspect
import json
import math
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import torch

import longspan
from longspan.deprecated.table import MOVED_MODULES, RENAMED
from longspan.engine.prepare import engine_of
from longspan.options import swift
from longspan.options.commands import COMMANDS
from longspan.options.help import flags_of
from longspan.options.kinds import FIELDS, forms
from tests.helpers import assert_match, gradients, random_ids, reference, step, tiled, tiny_model

RELEASED = json.loads(Path(__file__).with_name("interface.json").read_text())
ADDED_FLAGS = {
    *("keep_layers", "events_file", "save_minutes", "model_revision", "interleave_prob", "stopping_strategy"),
    *("join_files", "use_chat_template", "enable_thinking", "split_turns", "allow_changed_data"),
    *("share_prefix", "group_by_prefix", "rlhf_type", "beta", "loss_type", "label_smoothing", "rpo_alpha", "cpo_alpha"),
    *("simpo_gamma", "desirable_weight", "undesirable_weight", "ref_model", "ref_adapters", "quant_experts"),
    *("data_seed", "lr_scheduler_kwargs", "warmup_steps", "adam_epsilon", "save_strategy", "eval_strategy"),
    *("metric_for_best_model", "greater_is_better", "load_best_model_at_end", "early_stop_interval"),
    *("run_name", "project", "push_to_hub", "hub_model_id", "hub_private_repo", "hub_token", "commit_message"),
}
NEW_DEFAULTS = {"use_liger_kernel": "auto"}

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def test_every_flag_is_there_with_its_values_and_default_and_new_ones_are_listed():
    assert FIELDS.keys() == RELEASED["flags"].keys() | ADDED_FLAGS
    for name, (released_forms, default) in RELEASED["flags"].items():
        assert set(released_forms) <= set(forms(name)), name
        assert FIELDS[name].default == NEW_DEFAULTS.get(name, default), name
    for command, flags in RELEASED["commands"].items():
        assert set(flags) <= set(flags_of(COMMANDS[command])), command
    assert set(RELEASED["translated"]) <= {*swift.ALIASES, *swift.IGNORED, *swift.FIXED, *swift.SWITCHES, *FIELDS}


def call_problem(function, released):
    """How a call that the release took would fail today, if it would."""
    constructors = [function.__new__, function.__init__] if isinstance(function, type) else [function]
    renamed = {old: new for x in constructors for old, new in getattr(x, "old_keywords", {}).items()}
    today = [x for x in inspect.signature(function).parameters.values() if x.name != "self"]
    today = [x for x in today if not x.name.startswith("_") and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    names = [renamed.get(x.strip("*="), x.strip("*=")) for x in released]
    positional = [name for name, x in zip(names, released, strict=True) if not x.startswith("*")]
    if [x.name for x in today if x.kind is x.POSITIONAL_OR_KEYWORD][: len(positional)] != positional:
        return f"takes {[x.name for x in today]}, and took {released}"
    required = {name for name, x in zip(names, released, strict=True) if not x.endswith("=")}
    if needed := [x.name for x in today if x.default is x.empty and x.name not in required]:
        return f"now needs {needed}"
    if lost := set(names) - {x.name for x in today}:
        return f"no longer takes {lost}"
    return None


def problems_of(owner, members):
    fields = {name for kind in getattr(owner, "__mro__", ()) for name in inspect.get_annotations(kind)}
    for member, parameters in members.items():
        if member != "()" and not hasattr(owner, member) and member not in fields:
            yield f"has no {member}"
        elif parameters is not None:
            function = owner if member == "()" else getattr(owner, member)
            # A renamed method is a property on its class, and has the arguments of the one that it leads to.
            if not isinstance(function, property) and (problem := call_problem(function, parameters)):
                yield f"{member} {problem}"


def test_every_module_name_and_argument_is_there():
    problems = []
    for path, names in RELEASED["modules"].items():
        module = import_module(path)
        for name, members in names.items():
            if not hasattr(module, name):
                problems.append(f"{path} has no {name}")
            else:
                problems += [f"{path}.{name} {problem}" for problem in problems_of(getattr(module, name), members)]
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize(
    ("today", "released"),
    [(lambda b, a: 0, ["a", "b"]), (lambda a, b: 0, ["a"]), (lambda a: 0, ["a="]), (lambda a: 0, ["a", "*b="])],
)
def test_a_changed_signature_is_noticed(today, released):
    assert call_problem(today, released)


def test_the_table_lists_only_what_was_released_and_is_gone():
    source = Path(longspan.__file__).parent
    for old in MOVED_MODULES:
        assert f"longspan.{old}" in RELEASED["modules"]
        assert not (source / f"{old.replace('.', '/')}.py").exists()
    for path, names in RENAMED.items():
        assert names.keys() <= RELEASED["modules"][f"longspan.{path}"].keys()


def test_an_old_path_warns_a_script_at_its_own_line_and_imports_no_more_than_it_did():
    script = "import sys\nfrom longspan.train.names import LOG\nprint(LOG, 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout == "logging.jsonl False\n"
    advice = "longspan.train.names is deprecated. Use longspan.train.checkpoints.names."
    assert f"<string>:2: OldNameWarning: {advice}" in done.stderr


def test_an_old_name_is_the_new_object_and_says_so():
    from longspan.engine import settings

    with pytest.warns(DeprecationWarning, match=r"settings\.Wishes is deprecated. Use .*\.EngineConfig") as found:
        assert settings.Wishes is settings.EngineConfig
    assert found[0].filename == __file__
    with pytest.raises(ImportError):
        from longspan.engine.settings import Wish  # noqa: F401
    with pytest.raises(ModuleNotFoundError):
        import_module("longspan.engine.never_there")


def test_a_patch_through_an_old_path_has_its_effect_and_ends():
    from longspan.engine.offload import disk

    usual = disk.free_space
    with mock.patch("longspan.engine.disk.free_space", return_value=7):
        assert disk.free_space(Path()) == 7
    assert disk.free_space is usual


def test_a_released_program_that_finishes_its_engine_by_assignment_trains_as_before(tmp_path):
    from longspan.engine.store import Shelves

    from longspan.engine.planner import Room
    from longspan.engine.settings import Settings

    model, ids, shares, losses = tiny_model(), random_ids(30), [], []
    engine = engine_of(prepared := tiled(model, 8))
    engine.room, engine.on_progress = Room(math.inf), shares.append
    engine.on_losses = lambda _, each: losses.extend(each)
    with pytest.warns(DeprecationWarning, match="callbacks="):
        found = step(prepared, input_ids=ids[None], labels=ids[None])
    assert_match(found, reference(model, [(ids, ids)]))
    assert (shares[-1], len(losses), engine.budget) == (pytest.approx(1), 29, Room(math.inf))
    choice = engine.planner.choose(subject=engine.subject(prepared), tokens=30, wishes=engine.wishes, room=engine.room)
    assert choice.settings.tile_size == 8
    assert choice.need is choice.memory
    assert Settings(4, True, shelves=Shelves(0, 0, tmp_path)).shelves.folder == tmp_path


def test_a_walk_that_is_built_as_released_gives_the_stock_gradients():
    from longspan.engine.copier import Copier
    from longspan.engine.parked import Arrivals
    from longspan.engine.progress import Progress
    from longspan.engine.replay import Autocast
    from longspan.engine.stages import run_stages
    from longspan.engine.store import Store
    from longspan.engine.stream import cut_tiles, make_stream, targets_of
    from longspan.engine.walk import Walk

    from longspan.engine.settings import Settings
    from longspan.parallel.grid import Grid
    from longspan.parallel.ranks import Ranks

    model, ids, cpu = tiny_model(), random_ids(20), torch.device("cpu")
    wanted = reference(model, [(ids, ids)])
    tiles = cut_tiles(make_stream(targets_of(ids[None]), None, None), 6, cpu, Grid(), 0)
    given = model, cpu, Settings(6, True), 4, tiles, Store(), Arrivals((), Copier(cpu)), Ranks(), Grid(), Ranks()
    walk = Walk(*given, Autocast(cpu), Progress(model.config, tiles, True, None))
    loss, _ = run_stages(walk, ids, 19, torch.tensor(19.0))
    loss.backward()
    assert_match((loss.item(), gradients(model)), wanted)
