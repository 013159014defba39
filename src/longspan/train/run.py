"""`longspan.sft`: set up, build the model, train."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longspan.devices import is_out_of_memory, unfragmented
from longspan.errors import Failed, Refused, first_line
from longspan.models.build import build_model
from longspan.train.checkpoint import Saver
from longspan.train.events import Listener
from longspan.train.folder import open_folder
from longspan.train.logs import JsonLog, TensorBoardLog
from longspan.train.loop import Loop
from longspan.train.optimizer import Optimizer
from longspan.train.setup import Setup, set_up
from longspan.train.stopping import stop_requests
from longspan.train.summary import summary
from longspan.train.terminal import Display, Terminal


@dataclass(frozen=True)
class SftResult:
    output_dir: Path  # the run's own folder, with args.json and logging.jsonl
    checkpoint: Path  # the last one


def sft(**options: Any) -> SftResult:
    """Fine-tune a model. Takes the flags of `longspan sft` as keywords, and prints what that command prints.

    Raises:
        Refused: Bad input. Nothing was written.
        Failed: Training began and could not go on.
        KeyboardInterrupt: The run was stopped by a signal, after saving a checkpoint if it was given the time.
    """
    terminal = Terminal()
    with terminal.showing_warnings():
        try:
            setup = set_up(options)
        except OSError as error:
            raise Refused(
                f"Cannot use a path that was given: {first_line(error)}. Check it and its permissions."
            ) from error
        terminal.console.print(summary(setup), soft_wrap=True)
        for notice in setup.notices:
            terminal.note(notice)
        if setup.resumed and setup.resumed.step >= setup.steps.total:
            terminal.say(f"Nothing is left to train: the run is finished. Checkpoint: {setup.resumed.folder}", "bold")
            return SftResult(setup.resumed.folder.parent, setup.resumed.folder)
        try:
            with unfragmented(setup.placement.device):
                checkpoint = _train(setup, terminal)
        except Exception as error:
            if is_out_of_memory(error):
                raise Failed(_out_of_memory_advice(setup)) from error
            raise
    if setup.options.rope_scaling and setup.options.tuner_type == "lora":
        terminal.note("Load the base model with the same RoPE parameters: they are rope_scaling in args.json.")
    terminal.say(f"Done. Checkpoint: {checkpoint}", "bold")
    return SftResult(checkpoint.parent, checkpoint)


def _train(setup: Setup, terminal: Terminal) -> Path:
    options, resumed, device = setup.options, setup.resumed, setup.placement.device
    weights = str(resumed.folder) if resumed and options.tuner_type == "full" else None
    model = build_model(setup.source, options, setup.placement, weights)
    optimizer = Optimizer(model, options, setup.steps.total)
    if resumed:
        resumed.restore(optimizer)
    trained, total = sum(x.numel() for x in optimizer.masters.values()), sum(x.numel() for x in model.parameters())
    terminal.say(f"Training {trained:,} of {total:,} parameters ({options.tuner_type}).")

    folder = open_folder(setup.folder, options, resumed)
    if folder != setup.folder:
        terminal.note(f"Another run has taken that output folder. Writing to {folder}.")
        options = options.model_copy(update={"output_dir": str(folder)})
    step = resumed.step if resumed else 0
    saver = Saver(folder, model, setup.source.tokenizer, optimizer, options, setup.data.fingerprint(), setup.started)
    with ExitStack() as stack:
        listeners: list[Listener] = [JsonLog(folder, step)]
        if "tensorboard" in options.report_to:
            listeners.append(stack.enter_context(closing(TensorBoardLog(folder, step))))
        listeners.append(stack.enter_context(Display(terminal, device, setup.steps, step)))
        must_stop = stack.enter_context(stop_requests(terminal.note))
        loop = Loop(
            model, device, optimizer, setup.steps, setup.data.validation, options, listeners, saver, must_stop, step
        )
        checkpoint = loop.run()
    if loop.step < setup.steps.total:
        terminal.say(f"Stopped after step {loop.step}. Continue with --resume_from_checkpoint {checkpoint}", "bold")
        raise KeyboardInterrupt
    return checkpoint


def _out_of_memory_advice(setup: Setup) -> str:
    options = setup.options
    remedies = []
    if options.engine == "stock":
        remedies.append("use --engine tiled")
    if options.per_device_train_batch_size > 1:
        remedies.append("set --per_device_train_batch_size 1 and raise --gradient_accumulation_steps")
    if options.per_device_eval_batch_size > 1:
        remedies.append("set --per_device_eval_batch_size 1")
    if setup.tiling and setup.tiling[1].size > 1:
        remedies.append(f"lower --tile_size from {setup.tiling[1].size} to {setup.tiling[1].size // 2}")
    if options.tuner_type == "full":
        remedies.append("use --tuner_type lora")
    if options.torch_dtype == "float32":
        remedies.append("use --torch_dtype bfloat16")
    remedies.append("drop the longest rows with a lower --max_length and --truncation_strategy delete")
    return f"Out of memory on {setup.placement.device}. Try in turn: {'; '.join(remedies)}."
