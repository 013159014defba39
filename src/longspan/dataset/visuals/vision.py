"""Asks the model's own processor which tokens stand for an image or a video, and for its pixels."""

import hashlib
import json
import math
import os
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from transformers import AutoProcessor, PreTrainedConfig
from transformers.utils import cached_file

from longspan.batch.row import BadRow
from longspan.batch.visual import Kind, Visual
from longspan.dataset.visuals.ahead import ReadAhead
from longspan.dataset.visuals.images import read_image, thumbnail
from longspan.dataset.visuals.media import Media, content_hash
from longspan.dataset.visuals.video import Video, read_video
from longspan.engine.hf.vision import placeholder_id
from longspan.options.images import view_of
from longspan.options.schema import WorkloadOptions
from longspan.utils.errors import Failed, Refused, first_line

KINDS: tuple[Kind, ...] = ("image", "video")
WORKERS = min(4, os.cpu_count() or 1)

_SETTINGS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_TEMPLATES = ("chat_template.jinja", "chat_template.json")
_OF_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "video_metadata")
_REMEMBERED = 2**16  # the sizes of this many images stay in RAM, so that a page with many questions is decoded once


class Expansion(NamedTuple):
    """The text that the processor writes in place of an image's or a video's one token."""

    text: str  # with each run of placeholder tokens written only once, so that it is quick to tokenise
    runs: list[int]  # the length of each run
    layout: Mapping[str, NDArray[Any]]  # see `Visual.layout`


@dataclass(frozen=True)
class Pixels:
    """The `load` of a `Visual`."""

    vision: "Vision"
    media: Media

    def __call__(self) -> Mapping[str, Any]:
        return self.vision.ahead.get(self.media)


def pixels_of(visual: Visual) -> Pixels:
    assert isinstance(visual.load, Pixels)
    return visual.load


class Shows(Protocol):
    """A row or a prompt."""

    @property
    def visuals(self) -> Sequence[Visual]: ...


def read_ahead(calls: Iterable[Iterable[Shows]], ranks: int = 1, rank: int = 0) -> None:
    """Start decoding the visuals of the coming calls of the model. The `ranks` of a call take its visuals in turn."""
    distinct = ({x.digest: x.load for row in call for x in row.visuals if isinstance(x.load, Pixels)} for call in calls)
    if own := [pixels for call in distinct for pixels in list(call.values())[rank::ranks]]:
        own[0].vision.ahead.expect([pixels.media for pixels in own])


class Vision:
    """Nothing is loaded before the first image is met. Several threads may use it at once."""

    def __init__(self, name: str, revision: str | None, config: PreTrainedConfig, options: WorkloadOptions) -> None:
        self._name, self._revision, self._trusts = name, revision, options.trust_remote_code
        self._options, self._lock = options, threading.Lock()
        self.placeholders = {kind: token for kind in KINDS if (token := placeholder_id(config, kind)) is not None}
        self.ahead = ReadAhead(self._pixels, _workers, WORKERS)
        self._expansion = lru_cache(_REMEMBERED)(lambda media: _workers().submit(self._expanded, media))
        self._by_size: dict[tuple[int, int], Expansion] = {}

    @property
    def processor(self) -> Any:
        with self._lock:
            return self._processor

    def identity(self) -> str:
        """Return a hash of all that decides a visual's tokens besides its file. It needs no processor."""
        facts = [self._settings, self._hashes(_TEMPLATES), self.placeholders]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def size(self) -> dict[str, int] | None:
        """The image processor's `size` setting under --max_pixels, or None if that stays as it is.

        Shrinking the image is not enough: SmolVLM's processor would enlarge it again.
        """
        if not (most := self._options.max_pixels):
            return None
        size = dict(getattr(own := self.processor.image_processor, "size", None) or {})
        if size.keys() == {"longest_edge"}:
            return {"longest_edge": min(size["longest_edge"], math.isqrt(most))}
        is_area = size.keys() == {"shortest_edge", "longest_edge"} and hasattr(own, "merge_size")  # as with Qwen
        return {name: min(area, most) for name, area in size.items()} if is_area else None

    def token(self, kind: Kind) -> str:
        """The token that a chat template writes for an image or a video, and that the processor expands."""
        if kind not in self.placeholders or not (token := getattr(self.processor, f"{kind}_token", None)):
            raise Refused(
                f"The input has {kind}s, and {self._name} cannot read any. Use a vision-language model that can, "
                "such as Qwen/Qwen3-VL-2B-Instruct."
            )
        return str(token)

    def expansions(self, media: Sequence[Media]) -> list[Expansion]:
        """Each file is decoded the first time, so a damaged one raises `BadRow` before any training."""
        with self._lock:  # or two threads that miss the cache at once would both decode the file
            futures: list[Future[Expansion | str]] = list(map(self._expansion, media))
        found = [future.result() for future in futures]
        for each, problem in zip(media, found, strict=True):
            if isinstance(problem, str):
                raise BadRow(f"has {each.name}, which {problem}")
        return [each for each in found if isinstance(each, Expansion)]

    def expanded(self, text: str, media: Sequence[Media]) -> str:
        """Expand the tokens of `media` in a chat template's output."""
        texts: dict[Kind, list[str]] = {kind: [] for kind in KINDS}
        for each, expansion in zip(media, self.expansions(media), strict=True):
            texts[each.kind].append(expansion.text)
        for kind in (kind for kind in KINDS if texts[kind]):
            if (count := text.count(token := self.token(kind))) > len(texts[kind]):
                raise BadRow(f"has {token} in its text, which is the model's own mark for a picture. Remove it")
            if count < len(texts[kind]):
                raise BadRow(f"has {kind}s, which the chat template leaves out. Use the model's own chat template")
        return self.processor.get_text_with_replacements([text], texts["image"], texts["video"])[0][0]

    def visual(self, media: Media, layout: Mapping[str, NDArray[Any]], tokens: range) -> Visual:
        digest = hashlib.sha256(json.dumps([media.kind, media.content, media.page, self._settings]).encode()).digest()
        return Visual(media.kind, int.from_bytes(digest[:8], "little") >> 1, tokens, layout, Pixels(self, media))

    def preview(self, media: Media) -> dict[str, str]:
        """Return the name and a small copy of an image as the processor gets it, or of a video's first frame."""
        found = self._decoded(media)
        return {"name": media.name, "thumbnail": thumbnail(found.frames[0] if isinstance(found, Video) else found)}

    @cached_property
    def _settings(self) -> list[Any]:
        return [view_of(self._options) | {"read_pdf": None}, self._hashes(_SETTINGS)]

    def _hashes(self, names: Sequence[str]) -> list[str | None]:
        arguments: dict[str, Any] = {"revision": self._revision, "_raise_exceptions_for_missing_entries": False}
        paths = (cached_file(self._name, x, _raise_exceptions_for_connection_errors=False, **arguments) for x in names)
        return [path and content_hash(Path(path)) for path in paths]

    @cached_property
    def _processor(self) -> Any:
        try:
            found = AutoProcessor.from_pretrained(self._name, revision=self._revision, trust_remote_code=self._trusts)
        except Exception as error:  # a missing or damaged file surfaces as whatever its parser raises
            remedy = "Download the model again, with its processor's files."
            if isinstance(error, ImportError) or "torchvision" in str(error).lower():
                remedy = "Run: pip install 'longspan[vision]'"
            cause = first_line(error).partition(". ")[0]
            raise Refused(
                f"Images need the processor of {self._name}, which does not load: {cause}. {remedy}"
            ) from error
        if not hasattr(found, "image_processor"):
            raise Refused(f"{self._name} has no image processor. Add the base model's preprocessor_config.json to it.")
        found.tokenizer("a")  # the first call changes the tokenizer's settings, which is not thread-safe
        return found

    def _expanded(self, media: Media) -> Expansion | str:
        """Return the problem as text, because an exception would keep the pixels in memory."""
        self.token(media.kind)
        try:
            if isinstance(found := self._decoded(media), Video):
                return self._measured(found, media.kind)
            if found.size not in self._by_size:  # an image's tokens depend only on its size
                self._by_size[found.size] = self._measured(found, media.kind)
            return self._by_size[found.size]
        except BadRow as error:
            return str(error)

    def _measured(self, decoded: Image.Image | Video, kind: Kind) -> Expansion:
        output = self._processed(decoded, kind, return_text_replacement_offsets=True)
        offsets, tokenizer = output.get("text_replacement_offsets", [[]])[0], self.processor.tokenizer
        text, token = "".join(x["replacement"] for x in offsets), tokenizer.decode([self.placeholders[kind]])
        if token not in text or tokenizer(text, add_special_tokens=False).input_ids != list(output["input_ids"][0]):
            raise Refused(
                f"longspan cannot tell where the processor of {self._name} puts the tokens of {kind}s. "
                "Use another model, such as Qwen/Qwen3-VL-2B-Instruct."
            )
        run = re.compile(f"(?:{re.escape(token)})+")
        layout = {name: as_layout(value) for name, value in output.items() if "grid" in name}
        return Expansion(run.sub(lambda _: token, text), [len(x) // len(token) for x in run.findall(text)], layout)

    def _pixels(self, media: Media) -> Mapping[str, Any]:
        try:
            decoded = self._decoded(media)
            is_same = content_hash(Path(media.path)) == media.content
        except (BadRow, OSError):
            is_same = False
        if not is_same:
            raise Failed(
                f"{media.path} was changed or deleted while it was in use. Put it back and run again, with "
                "--resume_from_checkpoint auto if it was training."
            )
        output = self._processed(decoded, media.kind, return_tensors="pt")
        return {name: value for name, value in output.items() if name not in _OF_TEXT}

    def _decoded(self, media: Media) -> Image.Image | Video:
        if media.kind == "video":
            return read_video(Path(media.path), self._options)
        return read_image(media, self._options.max_pixels)

    def _processed(self, decoded: Image.Image | Video, kind: Kind, **arguments: Any) -> Any:
        if isinstance(decoded, Video):
            frames, metadata = np.stack([np.asarray(frame) for frame in decoded.frames]), dict(decoded.metadata)
            arguments |= {"videos": [frames], "video_metadata": [metadata], "do_sample_frames": False}
        else:
            arguments |= {"images": [[decoded]]} | ({"size": size} if (size := self.size()) else {})
        try:
            return self.processor(text=[self.token(kind)], add_special_tokens=False, padding=False, **arguments)
        except ValueError as error:
            raise BadRow(f"the model's processor rejects ({first_line(error)}). Replace or remove it") from None


def as_layout(value: Any) -> NDArray[Any]:
    """Fractions get 32 bits, as in the processor's tensors, so that positions are rounded as the stock model's are."""
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.kind == "f" else array


@cache
def _workers() -> ThreadPoolExecutor:
    """Threads suffice: decoding and resizing run without the GIL."""
    return ThreadPoolExecutor(WORKERS, "longspan-images")
