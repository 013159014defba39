"""The chat: its questions and replies, and the one process that keeps the model between them."""

import threading
from dataclasses import dataclass, field
from itertools import takewhile
from multiprocessing import Pipe
from queue import SimpleQueue
from typing import Any, Literal, NamedTuple

from longspan.ui.jobs.commands import Commands
from longspan.utils.errors import Refused


class Topic(NamedTuple):
    """The model and the document that a question is about. Consecutive questions on one topic are a conversation."""

    loading: dict[str, Any]  # the keywords of `longspan.load`
    file: str | None
    saved: int = 0  # the checkpoint's modification time, since a newer checkpoint may reuse its path
    edited: int = 0  # changes whenever the document does
    classifies: bool = False  # whether the model gives labels or scores, and no replies


@dataclass(eq=False)
class Turn:
    topic: Topic
    question: str
    sampling: dict[str, Any]
    state: Literal["waiting", "loading", "answering", "done", "cancelled", "failed"] = "waiting"
    is_cancelled: bool = False
    read: tuple[int, int] = (0, 0)  # prompt tokens read so far, and their total
    pages: list[dict[str, str]] = field(default_factory=list)  # the images that a conversation's first question shows
    text: str = ""
    reply: dict[str, Any] = field(default_factory=dict)
    error: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def is_open(self) -> bool:
        return self.state in ("waiting", "loading", "answering")


class _Worker:
    def __init__(self, commands: Commands, topic: Topic) -> None:
        self.model = topic.loading, topic.saved
        self.name: str | None = None  # the model's name, or None until it has loaded
        self.connection, theirs = Pipe()
        with theirs:
            number = theirs.fileno()
            self.job = commands.start([str(number)], "longspan.ui.jobs.chat_worker", pass_fds=[number])

    def end(self) -> None:
        """Kill the worker process, which has nothing to save."""
        self.job.process.kill()
        self.job.process.wait()


class Chat:
    """A thread answers the questions in order, whether or not a page is open."""

    def __init__(self, commands: Commands) -> None:
        self.turns: list[Turn] = []
        self._commands, self._lock = commands, threading.RLock()
        self._worker: _Worker | None = None
        self._waiting: SimpleQueue[Turn] = SimpleQueue()
        threading.Thread(target=self._answer_all, daemon=True).start()

    def held(self) -> str | None:
        """The name of the model that the chat has loaded, or None."""
        worker = self._worker
        return worker.name if worker and worker.job.is_alive() else None

    def ask(self, topic: Topic, question: str, sampling: dict[str, Any]) -> None:
        """Queue a question, unless the same question is already waiting or being answered."""
        with self._lock:
            going = (turn for turn in self.turns if turn.is_open and not turn.is_cancelled)
            if not any((x.topic, x.question, x.sampling) == (topic, question, sampling) for x in going):
                self.turns.append(turn := Turn(topic, question, sampling))
                self._waiting.put(turn)

    def cancel(self) -> None:
        """Cancel every unanswered question. A model that has finished loading stays loaded."""
        with self._lock:
            for turn in (turn for turn in self.turns if turn.is_open):
                turn.is_cancelled = True
                if turn.state == "waiting":
                    turn.state = "cancelled"
                elif (turn.state == "loading" or turn.topic.classifies) and self._worker:
                    self._worker.end()

    def clear(self) -> None:
        with self._lock:
            self.cancel()
            self.turns = []

    def free(self) -> None:
        """Unload the model. The conversation is kept, and the next question loads the model again."""
        with self._lock:
            self.cancel()
            if self._worker:
                self._worker.end()

    def _answer_all(self) -> None:
        while True:
            turn = self._waiting.get()
            try:
                self._answer(turn)
            except Exception as error:  # the questions after it must still be answered
                turn.error = str(error) if isinstance(error, Refused) else repr(error)
                turn.state = "failed"

    def _answer(self, turn: Turn) -> None:
        with self._lock:
            if turn.is_cancelled:
                return
            worker, history = self._worker_for(turn.topic), self._history(turn)
            turn.state = "answering" if worker.name else "loading"
        noted = len(worker.job.output().notes)
        try:
            if worker.name or self._load(worker, turn):
                asked = {"question": turn.question, "file": turn.topic.file, "history": history}
                worker.connection.send(asked | turn.sampling)
                self._listen(worker, turn)
        except (EOFError, ConnectionError):
            worker.job.process.wait()
            turn.error = "" if turn.is_cancelled else worker.job.output().error
        turn.notes = worker.job.output().notes[noted:]
        turn.state = "failed" if turn.error else "done" if turn.reply else "cancelled"

    def _worker_for(self, topic: Topic) -> _Worker:
        """Return a worker for the topic's model. A worker with another model is ended first, to free the device."""
        if worker := self._worker:
            if self.held() and worker.model == (topic.loading, topic.saved):
                return worker
            worker.end()
            worker.connection.close()
        self._worker = _Worker(self._commands, topic)
        return self._worker

    def _history(self, turn: Turn) -> list[tuple[str, str]]:
        """The conversation so far. A question that got no reply neither joins nor ends it."""
        answered = [earlier for earlier in self.turns[: self.turns.index(turn)] if earlier.state == "done"]
        alike = takewhile(lambda earlier: earlier.topic == turn.topic, reversed(answered))
        return [(earlier.question, earlier.text) for earlier in alike][::-1]

    def _load(self, worker: _Worker, turn: Turn) -> bool:
        worker.connection.send((turn.topic.loading, turn.topic.classifies))
        kind, value = worker.connection.recv()
        if kind == "error":
            turn.error = value
            worker.end()
            return False
        with self._lock:
            worker.name, turn.state = value, "answering"
        return True

    def _listen(self, worker: _Worker, turn: Turn) -> None:
        while True:
            match worker.connection.recv():
                case "progress", read:
                    turn.read = read
                case "pages", pages:
                    turn.pages = pages
                case "text", text:
                    turn.text += text
                case "error", error:
                    turn.error = error
                    return
                case "reply", reply:
                    if reply:
                        turn.reply, turn.text = reply, reply["response"]
                    return
            worker.connection.send(not turn.is_cancelled)
