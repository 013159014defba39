"""How the terminal and the log files follow a run."""

from pathlib import Path

Record = dict[str, float | None]


class Listener:
    def progress(self, steps: float, tokens: float) -> None:
        """Steps finished, with the fraction of the present one, and the tokens trained on since this process began."""

    def validating(self, share: float) -> None:
        """Validation has come this far."""

    def logged(self, record: Record) -> None:
        """A line of logging.jsonl."""

    def saved(self, checkpoint: Path) -> None:
        """The checkpoint is whole and on disk."""
