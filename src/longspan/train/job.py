"""One rank's work in a run: set up, build the model and train. The main process also prints and writes the logs."""

from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from longspan.dataset.rows import Numbers
from longspan.dataset.sharing.calls import SharingRules
from longspan.dataset.sharing.saving import rules_for, shares
from longspan.engine.hf.embed_and_head import rope_class
from longspan.engine.tiled.rank_sync import Parallelism
from longspan.launch.world import World
from longspan.models.as_trained import WeightsAsTrained
from longspan.models.build import load_model
from longspan.models.heritage import Heritage
from longspan.models.identity import check_base, find_change, weights_hash
from longspan.models.stored import fingerprint, written_config
from longspan.models.untrained import check_learnable
from longspan.objectives.base import Scores, objective_for
from longspan.objectives.online import Online
from longspan.parallel.ranks import Ranks
from longspan.runs.best import logged_scores
from longspan.runs.events import EventLog, Listener
from longspan.runs.names import STATE
from longspan.runs.owner import continued_run, run_id
from longspan.runs.stored import read_checkpoint_json, trained_prompts
from longspan.sizing.out_of_memory import engine_remedies, explaining_out_of_memory, smaller_weights
from longspan.train.cadence import Cadence
from longspan.train.checkpoints.checkpoint import Saver
from longspan.train.checkpoints.folder import check_shared, keep_inputs, open_folder
from longspan.train.checkpoints.manager import CheckpointManager
from longspan.train.display import Bystander, Display
from longspan.train.ending import conclude
from longspan.train.logs import CompletionsLog, JsonLog, TensorBoardLog
from longspan.train.loop import Loop
from longspan.train.online import OnlineRun
from longspan.train.optim.optimizer import Optimizer
from longspan.train.reference import ReferenceJob
from longspan.train.reporting.trackers import TRACKERS, Tracker
from longspan.train.setup import Setup, set_up
from longspan.train.summary import summary
from longspan.utils.devices import unfragmented
from longspan.utils.errors import Refused, paths_checked
from longspan.utils.notices import held_back, notify
from longspan.utils.stopping import stop_requests
from longspan.utils.streams import lossy_output
from longspan.utils.terminal import Terminal

_NO_OPTIONS = ("events_file", "callbacks", "command", "functions")


@lossy_output()
def run_job(given: dict[str, Any], world: World) -> str:
    """Train. Returns the last checkpoint's path, or the best one's if `load_best_model_at_end` is set."""
    terminal = Terminal(quiet=not world.leads)
    events = EventLog(given.get("events_file") if world.leads else None)
    with terminal.showing_notices(events.notified):
        flags = {name: value for name, value in given.items() if name not in _NO_OPTIONS}
        with paths_checked(), held_back() as notices:  # the notes are printed below the summary
            setup = set_up(flags, world, given.get("command"))
        continued = continued_run(setup.folder, setup.resumed.folder) if setup.resumed else None
        events.planned(setup.folder, setup.resumed.step if setup.resumed else 0, setup.steps.total, continued)
        terminal.console.print(summary(setup, world.rank_info.ranks), soft_wrap=True)
        notify(*notices)
        _warn_of_restart(setup, world)
        cadence = _cadence(setup, world)
        if setup.resumed and (setup.resumed.step >= setup.steps.total or cadence.has_stalled):
            way_on = " To go on, raise --early_stop_interval." if setup.resumed.step < setup.steps.total else ""
            terminal.say(f"Nothing is left to train: the run is finished.{way_on}", "bold")
            return str(conclude(setup.resumed.folder, cadence, terminal, world, setup.data.overlap))
        device = setup.placement.device
        has_heap = setup.tiling is not None and setup.tiling.has_heap
        with explaining_out_of_memory(device, _memory_remedies(setup)), unfragmented(device, frugal=not has_heap):
            checkpoint = _train(setup, world, terminal, events, cadence, given)
        if isinstance(setup.options.rope_scaling, dict) and setup.options.tuner_type != "full":
            notify(
                "This adapter was trained with RoPE scaling. "
                "Load its base model with the same RoPE parameters: see rope_scaling in args.json."
            )
        _warn_of_restart(setup, world)
        return str(conclude(checkpoint, cadence, terminal, world, setup.data.overlap))


def _cadence(setup: Setup, world: World) -> Cadence:
    """Build the run's `Cadence`. A resumed run gets its earlier validation scores from the log.

    Only the main process reads the log, because other machines may not see that file.
    """
    cadence, resumed = Cadence(setup.options, setup.steps.per_epoch, setup.steps.total), setup.resumed
    if resumed:
        logged = world.everyone.gather(logged_scores(resumed.folder.parent, cadence.metric) if world.leads else {})[0]
        since = cadence.compared_after = setup.validation["compared_after"]
        cadence.scores = {step: score for step, score in logged.items() if since < step <= resumed.step}
    return cadence


def _warn_of_restart(setup: Setup, world: World) -> None:
    """Warn if the run restarts from step 0. The warning goes to stderr, so it shows even if stdout is redirected."""
    if setup.restart_warning:
        Terminal(quiet=not world.leads, stderr=True).say(f"WARNING: {setup.restart_warning}", "bold red")


def _train(
    setup: Setup,
    world: World,
    terminal: Terminal,
    events: EventLog,
    cadence: Cadence,
    given: dict[str, Any],
) -> Path:
    options, resumed, device = setup.options, setup.resumed, setup.placement.device
    weights = str(resumed.folder) if resumed and options.tuner_type == "full" else None
    objective = objective_for(options)
    online = OnlineRun(objective, setup, world, given.get("functions", {})) if isinstance(objective, Online) else None
    base = _checked_base(setup, weights, world)
    assert setup.blueprint
    if not resumed:
        check_learnable(setup.blueprint, setup.data.train)
    layout, (scores, reference) = setup.layout, _reference(setup, world, terminal)
    model, shard_spec = load_model(
        setup.source,
        options,
        setup.placement,
        layout,
        weights,
        quiet=not world.leads,
        parallelism=Parallelism.for_training(layout, setup.grid),
        budget=setup.tiling.estimator.budget if setup.tiling else None,
        planner=setup.tiling.estimator.planner if setup.tiling else None,
    )
    if online:
        online.attach(model)
        base |= online.facts
    optimizer = Optimizer(model, options, setup.steps.total, shard_spec, device)
    if resumed:
        resumed.restore(optimizer)
    trained, total = setup.parameters
    terminal.say(f"Training {trained:,} of {total:,} parameters ({options.tuner_type}).")

    with ExitStack() as stack:
        own = stack.enter_context(open_folder(setup.folder, options, resumed)) if world.leads else setup.folder
        step, steps, validation = resumed.step if resumed else 0, setup.steps, setup.data.validation
        if (folder := world.everyone.gather(own)[0]) != setup.folder:
            notify(f"Another run has taken that output folder. Writing to {folder}.")
            events.planned(folder, step, steps.total)
            options = options.updated(output_dir=str(folder))
        if options.is_divided:
            check_shared(folder, world)
        saver = Saver(
            run=folder,
            model=model,
            tokenizer=setup.source.tokenizer,
            optimizer=optimizer,
            options=options,
            data_fingerprint=setup.fingerprint,
            started=setup.started,
            rows_per_step=steps.size,
            writers=world.everyone if options.is_divided else Ranks(),
            run_id=world.everyone.gather(run_id(folder))[0],
            facts=base
            | setup.validation
            | {"longest_row": _longest_row(setup)}
            | ({"reference": scores.name} if scores else {}),
            prompts=_trained_prompts(setup),
            heritage=_heritage(setup, weights) if world.leads and options.tuner_type == "full" else None,
        )
        events.claimed(saver.run_id)
        if world.leads:
            keep_inputs(folder, [*options.dataset, *options.val_dataset], scores)
            if online:
                online.keep_start(folder)
        if world.leads or options.is_divided:
            with world.saving():
                saver.rehearse()
        world.everyone.gather(None)
        listeners: list[Listener] = [Bystander()]
        if world.leads:
            listeners = [JsonLog(folder, step), events]
            if options.log_completions and online:
                listeners.append(CompletionsLog(folder, step))
            if "tensorboard" in options.report_to:
                listeners.append(stack.enter_context(closing(TensorBoardLog(folder, step))))
            for name in TRACKERS:
                if name in options.report_to:
                    listeners.append(stack.enter_context(Tracker(name, folder, saver.run_id, options)))
            share = setup.saving.result(options)["computed_share"]
            listeners.append(stack.enter_context(Display(terminal, device, steps, step, share)))
        signalled = stack.enter_context(stop_requests())
        stack.enter_context(world.training(options.ddp_timeout))
        cadence.options = options
        checkpoints = CheckpointManager(saver, world, listeners, step)
        loop = Loop(
            model,
            device,
            optimizer,
            steps,
            validation,
            options,
            listeners,
            checkpoints,
            signalled,
            world,
            layout,
            objective,
            validation_sets=setup.data.validation_sets,
            sharing=_sharing_rules(setup, world),
            reference=reference,
            cadence=cadence,
            resumed_from=resumed.folder if resumed else None,
            callbacks=given.get("callbacks", ()),
            tokenizer=setup.source.tokenizer,
        )
        checkpoint = loop.run()
        if loop.was_interrupted:
            advice = f"Continue with --resume_from_checkpoint {checkpoint}"
            if options.save_only_model:
                advice = f"The weights are in {checkpoint}. With --save_only_model the run cannot be resumed."
            terminal.say(f"Stopped after step {loop.step}. {advice}", "bold")
            raise KeyboardInterrupt
    return checkpoint


def _checked_base(setup: Setup, resumed_weights: str | None, world: World) -> dict[str, Any]:
    """Check that the base model is the one that the resumed checkpoint or the starting adapter was trained on.

    Returns the hash of the base model's weights and its config, which every checkpoint records.
    """
    options, source, resumed = setup.options, setup.source, setup.resumed
    loaded = replace(source, name=resumed_weights or source.name)
    is_needed = options.tuner_type != "full" or world.everyone.size > 1
    whole = weights_hash(loaded, world) if is_needed else None
    # Each rank hashed only its share of the weights, so also compare the quick fingerprint of each rank's own files.
    if is_needed and len(set(world.everyone.gather((whole, fingerprint(loaded.name, loaded.revision))))) > 1:
        raise Refused("The ranks have loaded different weights. Give every machine the same --model.")
    frozen = None if options.tuner_type == "full" else whole
    if resumed:
        if change := find_change(source, frozen, resumed.state, resumed.folder):
            raise Refused(
                f"{change} A run must resume on the base model that it began with. Restore the base model's files, "
                "give an unchanged copy as --model, or start a new run."
            )
    elif options.adapters:
        check_base(source, Path(options.adapters), setup.base_is_named, frozen)
    return {"weights": frozen, "config": written_config(source.name, source.revision)}


def _heritage(setup: Setup, resumed_weights: str | None) -> Heritage:
    source = setup.source
    stored = WeightsAsTrained(resumed_weights or source.name, source, setup.options, setup.placement.dtype)
    return Heritage.of(source, stored, setup.encoder.image_size)


def _longest_row(setup: Setup) -> int:
    """The most tokens in a row of this run, or of the run that wrote the adapter or model that it starts from."""
    earlier = read_checkpoint_json(_start(setup) / STATE).get("longest_row", 0)
    return max(int(setup.data.documents.lengths.max()), earlier)


def _start(setup: Setup) -> Path:
    return setup.resumed.folder if setup.resumed else Path(setup.options.adapters or setup.source.name)


def _trained_prompts(setup: Setup) -> Numbers:
    """The prompt hashes of this run's training rows, plus those recorded by the checkpoint that it starts from."""
    own, earlier = setup.data.documents.column("prompt"), trained_prompts(_start(setup))
    return np.unique(own) if earlier is None else np.union1d(own, earlier)


def _reference(setup: Setup, world: World, terminal: Terminal) -> tuple[Path | None, Scores]:
    """Return the cache file of the reference model's scores, and the scores of the rows that the run still needs."""
    if not setup.options.objective.needs_reference:
        return None, {}
    assert setup.blueprint
    data, resumed = setup.data, setup.resumed
    wanted = [(data.train, setup.steps.used_from(resumed.step if resumed else 0))]
    wanted += [(rows, np.arange(len(rows))) for rows in data.validation_sets.values() or [data.validation]]
    job = ReferenceJob(setup.blueprint, setup.tiling and setup.tiling.estimator, setup.layout, world, terminal)
    return job.run(wanted, resumed)


def _sharing_rules(setup: Setup, world: World) -> SharingRules | None:
    if not (setup.tiling and shares(setup.options)):
        return None
    fits = partial(setup.tiling.estimator.holds_tree, ranks=world.everyone, has_heap=setup.tiling.has_heap)
    return rules_for(setup.options, partial(rope_class, setup.source.text), fits)


def _memory_remedies(setup: Setup) -> list[str]:
    options, device = setup.options, setup.placement.device
    remedies = []
    if options.per_device_train_batch_size > 1:
        remedies.append("set --per_device_train_batch_size 1 and raise --gradient_accumulation_steps")
    if options.per_device_eval_batch_size > 1:
        remedies.append("set --per_device_eval_batch_size 1")
    capacity = tile_size = None
    if setup.tiling and (choice := setup.tiling.largest.choice):
        capacity, tile_size = setup.tiling.estimator.machine.capacity, choice.plan.tile_size
    remedies += engine_remedies(options, device, capacity, tile_size)
    if setup.tiling and device.type == "cuda" and options.shard != "full":
        remedies.append("on several GPUs use --shard full")
    remedies += smaller_weights(options)
    remedies.append("drop the longest rows with a lower --max_length and --truncation_strategy delete")
    return remedies
