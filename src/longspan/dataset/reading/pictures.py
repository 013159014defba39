"""Puts the images and videos of a record into its messages, as tags (see `visuals/media.py`)."""

import base64
import binascii
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from longspan.batch.row import BadRow
from longspan.batch.visual import Kind
from longspan.dataset.formats.documents import under_names
from longspan.dataset.reading import keys
from longspan.dataset.reading.columns import DROPPED
from longspan.dataset.reading.fields import Fields
from longspan.dataset.reading.messages import Conversation, are_turns
from longspan.dataset.reading.nested import Named
from longspan.dataset.reading.values import as_structure, file_names, is_blank, is_media, rows_of
from longspan.dataset.sources.named import DocumentFolder
from longspan.dataset.visuals.media import TAG, media_in
from longspan.utils.notices import notify
from longspan.utils.text import counted

_KEYS: dict[Kind, tuple[str, ...]] = {"image": keys.IMAGES, "video": keys.VIDEOS}
_PART_TYPES: dict[str, Kind] = {"image": "image", "image_url": "image", "input_image": "image", "video": "video"}
_SOURCES = ("image", "image_url", "video", "url", "path")  # the keys under which a part has its file
_WITH_PARTS = (*keys.TURNS, *keys.QUESTIONS, *keys.PAIRED, "input")
_HAS_PART = re.compile(rf"""["']type["']: ?["']({"|".join(_PART_TYPES)})["']""")
_LONGEST_QUESTION = 2000  # characters. A longer text after the last image is a document, which truncation may cut


def has_pictures(given: dict[str, Any]) -> bool:
    return any(_listed(given, kind) for kind in _KEYS) or any(_HAS_PART.search(str(given.get(x))) for x in _WITH_PARTS)


class Pictures:
    """The images and videos of one record. `named` is the record without them, and `placed` puts them back."""

    def __init__(self, named: Named, folder: DocumentFolder) -> None:
        self._folder, given = folder, dict(named.given)
        self.keys: list[str] = []  # those that were read
        # Each file and its tags, for each kind that the record has a key or a part for.
        self._tags: dict[Kind, list[tuple[Path, str]]] = {}
        for kind in (kind for kind, names in _KEYS.items() if not given.keys().isdisjoint(names)):
            self._tags[kind] = []
            for key in _listed(given, kind):
                try:
                    self._tags[kind] += self._read(given.pop(key), kind, named.spelled.get(key, key))
                except BadRow as error:
                    drop = Fields(*named).flag({key: DROPPED})
                    raise BadRow(f"{error}. If the row makes sense without the picture, drop it with {drop}") from None
                self.keys.append(key)
        for key in given.keys() & set(_WITH_PARTS):
            self._bare = Counter[Kind]()  # the parts so far that name no file
            is_spelled = isinstance(value := given[key], str) and _HAS_PART.search(value) and are_turns(value)
            given[key] = self._without_parts(as_structure(value) if is_spelled else value)
        self.named = named._replace(given=given)

    def placed(self, example: Any) -> Any:
        """Return the example with a tag for each `<image>` and `<video>`, and with what its tags stand for."""
        known = self._folder.media
        if not isinstance(example, Conversation):
            if any(self._tags.values()) or (isinstance(example, str) and media_in(example, known)):
                raise BadRow("has images and no question about them. Give the row a `question` and an `answer`")
            return example
        if not (self._tags or known):
            return example
        contents = [message["content"] for message in example.messages]
        asked = [at for at, message in enumerate(example.messages) if message["role"] == "user"]
        for kind in self._tags:
            contents = self._filled(contents, kind, asked[0] if asked else 0)
        found = [media_in(content, known) for content in contents]
        if self._tags and not any(found):
            notify("A row's key for images or videos names none, so the row is trained as text alone.")
        for number, message in enumerate(example.messages, 1):
            if found[number - 1] and message["role"] == "assistant":
                raise BadRow(f"has a picture in message {number}, a reply. The model writes only text: remove it")
        if asked and found[asked[-1]]:
            (head, tail), after = example.question, len(TAG.split(contents[asked[-1]])[-1].rstrip())
            example = example._replace(question=(0, after if head or after <= _LONGEST_QUESTION else min(tail, after)))
        messages = [message | {"content": content} for message, content in zip(example.messages, contents, strict=True)]
        return example._replace(messages=messages, media={x.tag: x for each in found for x in each})

    def _filled(self, contents: list[str], kind: Kind, first_asked: int) -> list[str]:
        """Without any `<image>` in the text, the images go before the first question, as in ms-swift.

        Several PDFs then stand under their names, as they do in `infer`.
        """
        mark, tags = f"<{kind}>", [tag for _, tag in self._tags[kind]]
        if not (count := sum(content.count(mark) for content in contents)):
            has_pdf = any(path.suffix.lower() == ".pdf" for path, _ in self._tags[kind])
            shown = under_names(self._tags[kind]) if has_pdf else "".join(tags)
            return [*contents[:first_asked], shown + contents[first_asked], *contents[first_asked + 1 :]]
        if count != len(tags):
            raise BadRow(
                f"has {counted(count, f'{mark} tag')} in its text, and {counted(len(tags), kind)} in "
                f"`{kind}s`. Give one {kind} for each tag, or for each part of type {kind} that names no file"
            )
        waiting = iter(tags)
        return [re.sub(mark, lambda _: next(waiting), content) for content in contents]

    def _without_parts(self, value: Any) -> Any:
        """Turn each part that is an image or a video into a part of text."""
        if isinstance(value, list):
            return list(map(self._without_parts, value))
        if not isinstance(value, dict):
            return value
        if not (kind := _PART_TYPES.get(str(value.get("type")))):
            return {key: self._without_parts(x) if key in ("content", "value") else x for key, x in value.items()}
        own = {key: x for key, x in value.items() if key not in ("type", "detail") and not is_blank(x)}
        if own.pop("index", self._bare[kind]) != self._bare[kind]:
            raise BadRow(f"has parts of type {kind} whose `index` does not count up from 0. Put the files in order")
        if len(own) > 1 or own.keys() - set(_SOURCES):
            raise BadRow(f"has a part of type {kind} with {', '.join(own)}. Give it only its file, as `{kind}`")
        if not own:
            self._tags.setdefault(kind, [])
            self._bare[kind] += 1
            return {"type": "text", "text": f"<{kind}>"}
        return {"type": "text", "text": "".join(tag for _, tag in self._read(own.popitem()[1], kind, "messages"))}

    def _read(self, value: Any, kind: Kind, key: str) -> Iterator[tuple[Path, str]]:
        """Yield each file in a cell, and its tags. One file has several tags if it has several pages."""
        for entry in _entries(value, self._folder):
            if isinstance(entry, dict):  # as `datasets` or OpenAI store it
                entry = next((entry[name] for name in ("bytes", "path", "url") if entry.get(name)), None)
            if not isinstance(entry, str | bytes) or not entry:
                raise BadRow(f"has an entry in `{key}` that is no {kind}. Give the name of one file for each {kind}")
            content = entry if isinstance(entry, bytes) else _in_data_url(entry, key)
            name = f"an embedded {kind}" if content else str(entry).strip()
            try:
                path = self._folder.keep(content) if content else self._folder.find(name)
                if path.suffix.lower() == ".pdf" and self._folder.options.read_pdf != "pages":
                    raise BadRow("is a PDF. Add --read_pdf pages, so that `infer` too shows the model a PDF's pages")
                yield path, self._folder.tags(path, kind == "video")
            except BadRow as error:
                raise BadRow(f"has {name[:200]} in `{key}`, which {error}") from None


def _listed(given: dict[str, Any], kind: Kind) -> list[str]:
    """Return the keys that hold the record's images, or its videos. A key such as `image` may also be a flag."""
    return [key for key, value in given.items() if key in _KEYS[kind] and is_media(kind, value)]


def _entries(value: Any, folder: DocumentFolder) -> list[Any]:
    if isinstance(value := rows_of(as_structure(value)), list):
        return value
    return file_names(value, folder.has) if isinstance(value, str) and not value.startswith("data:") else [value]


def _in_data_url(text: str, key: str) -> bytes | None:
    if not (start := re.match(r"data:[\w/+.-]*;base64,", text)):
        return None
    try:
        return base64.b64decode(text[start.end() :])
    except (binascii.Error, ValueError):
        raise BadRow(f"has base64 in `{key}` that is damaged or cut short. Encode the file again") from None
