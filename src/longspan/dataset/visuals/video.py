"""Takes frames from a video, at even intervals over its whole length."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from longspan.batch.row import BadRow
from longspan.dataset.visuals.images import check_pixels, shrunk
from longspan.options.images import ViewOptions
from longspan.utils.errors import Refused, first_line

_FRAME_PIXELS = 600_000
# A playlist that is named like a video would make FFmpeg open other files and addresses.
_CONTAINERS = {"format_whitelist": "mov,matroska,avi"}
_CUT_SHORT = "is damaged or cut short: some of its frames are missing. Copy it again"
_MATROSKA_PARTS = (b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67")  # the ids of the header, and of the segment after it


class Video(NamedTuple):
    frames: list[Image.Image]
    metadata: dict[str, Any]  # as transformers' `VideoMetadata`, from which a processor gets each frame's time


def read_video(path: Path, options: ViewOptions) -> Video:
    with _opened(path) as (container, stream):
        check_pixels(stream.width, stream.height)
        count, rate = _length(container, stream)
    if path.stat().st_size < _matroska_size(path):
        raise BadRow(_CUT_SHORT)
    wanted = max(2, min(int(count / rate * options.video_fps), options.video_max_frames, count))
    # Frames are taken by their time, because a phone's or a screen recorder's frame rate varies.
    numbers = np.linspace(0, count - 1, wanted).round().astype(int).tolist()
    frames: list[Image.Image] = []
    with _opened(path) as (container, stream):
        for frame, until in _frames(container.decode(stream), rate):
            if due := sum(number < until for number in numbers[len(frames) :]):
                check_pixels(frame.width, frame.height)
                image = frame.to_image().rotate(frame.rotation, expand=True)
                image = image.resize(frames[0].size) if frames else shrunk(image, options.max_pixels or _FRAME_PIXELS)
                frames += [image] * due
    if not frames:
        raise BadRow("is damaged: none of its frames can be decoded. Copy it again")
    return Video(frames, {"total_num_frames": count, "fps": rate, "duration": count / rate, "frames_indices": numbers})


def _length(container: Any, stream: Any) -> tuple[int, float]:
    """Return the number of frames, and their mean rate. A file's header may state neither, so the packets are read."""
    packets = []
    for packet in container.demux():
        if packet.is_corrupt:  # an MP4 or AVI file ends inside this packet, which may be one of sound
            raise BadRow(_CUT_SHORT)
        if packet.size and packet.stream_index == stream.index:
            packets.append((packet.pts, packet.is_discard))
    times = [time for time, is_trimmed in packets if not is_trimmed]
    span = 0 if None in times or not times else (max(times) - min(times)) * stream.time_base
    rate = (len(times) - 1) / span if span else stream.average_rate
    if not (times and rate) or len(packets) < 0.9 * stream.frames:  # an AVI file also counts frames that it repeats
        raise BadRow(_CUT_SHORT)
    return len(times), float(rate)


def _matroska_size(path: Path) -> int:
    """Return the size in bytes that an MKV or WebM file states, or 0. FFmpeg reads a shorter file without an error."""
    with path.open("rb") as file:
        for part in _MATROSKA_PARTS:
            if file.read(4) != part or not (first := file.read(1)):
                return 0
            width = 9 - first[0].bit_length()  # the leading zeros and a one give the number of bytes of the size
            unknown = 2 ** (7 * width) - 1  # as in a live recording
            if (size := int.from_bytes(first + file.read(width - 1)) & unknown) == unknown:
                return 0
            end = file.tell() + size
            file.seek(min(end, path.stat().st_size))
    return end


def _frames(decoded: Iterator[Any], rate: float) -> Iterator[tuple[Any, float]]:
    """Yield each frame with the time at which the next one replaces it, in units of 1 / `rate` seconds."""
    shown = first = next(decoded, None)
    if first is None:
        return
    for number, frame in enumerate(decoded, 1):
        yield shown, number if None in (frame.time, first.time) else round((frame.time - first.time) * rate)
        shown = frame
    yield shown, np.inf


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    try:
        import av
    except ImportError:
        raise Refused("Videos need the package av. Run: pip install 'longspan[vision]'") from None
    try:
        with path.open("rb") as file, av.open(file, container_options=_CONTAINERS) as container:
            if not container.streams.video:
                raise BadRow("has sound and no picture. Remove it")
            yield container, container.streams.video[0]
    except (av.FFmpegError, OSError) as error:
        raise BadRow(f"is damaged, or is not MP4, MOV, MKV, WebM or AVI ({first_line(error)}). Save it again") from None
