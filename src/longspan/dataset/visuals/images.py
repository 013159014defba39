"""Decodes an image or a page into the RGB picture that a viewer would show."""

import base64
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from longspan.batch.row import BadRow
from longspan.dataset.converters import guard
from longspan.dataset.visuals.media import VIDEOS, Media, content_hash
from longspan.options.images import MOST_PIXELS
from longspan.utils.errors import first_line

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # for others, such as EPS, Pillow starts a program
_PAGE_PIXELS = 2_000_000  # an A4 page at 144 dpi
_THUMBNAIL = 400  # pixels along the longer side


def media_of(path: Path, is_video: bool = False) -> list[Media]:
    """Return what a file shows: one image or video, or each page of a PDF or a TIFF file."""
    content = content_hash(path)
    if is_video or path.suffix.lower() in VIDEOS:
        return [Media("video", str(path), content)]
    if _is_pdf(path):
        pages = guard.call("pages:count_pages", path)
    else:
        with _opened(path) as image:
            # The further pictures in a camera's JPEG file (MPO) are previews or depth maps.
            pages = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
            if pages > 1 and image.format != "TIFF":
                raise BadRow(f"is an animation of {pages} frames. Save one frame as an image, or all as an MP4 video")
        if pages == 1:
            return [Media("image", str(path), content)]
    return [Media("image", str(path), content, page) for page in range(1, pages + 1)]


def read_image(media: Media, max_pixels: int | None) -> Image.Image:
    path, index = Path(media.path), max(media.page - 1, 0)
    if _is_pdf(path):
        return Image.fromarray(guard.call("pages:draw_page", path, index, max_pixels or _PAGE_PIXELS))
    with _opened(path) as image:
        image.seek(index)
        check_pixels(*image.size)
        return shrunk(_with_square_pixels(as_rgb(image)), max_pixels)


def as_rgb(image: Image.Image) -> Image.Image:
    """Turn the image as its EXIF data says, and put white behind what is transparent."""
    image, profile = ImageOps.exif_transpose(image), image.info.get("icc_profile")
    if image.mode in ("I", "F"):
        raise BadRow("has signed or 32-bit pixels, which have no agreed range of brightness. Save it with 8 bits")
    if image.mode.startswith("I;16"):  # Pillow's own conversion makes every value over 255 white
        values = np.asarray(image)
        is_clear = values == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(is_clear, 255, values >> 8).astype(np.uint8))
    if image.mode == "CMYK" and profile:
        image = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), "CMYK", "RGB").apply(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _with_square_pixels(image: Image.Image) -> Image.Image:
    """A fax has 204 dots to the inch across the page and only 98 down it."""
    across, down = map(float, image.info.get("dpi") or (1, 1))
    is_fax = 1.5 * down < across < 2.5 * down
    return image.resize((image.width, round(image.height * across / down))) if is_fax else image


def shrunk(image: Image.Image, max_pixels: int | None) -> Image.Image:
    if not max_pixels or image.width * image.height <= max_pixels:
        return image
    scale = math.sqrt(max_pixels / (image.width * image.height))
    return image.resize((max(1, int(image.width * scale)), max(1, int(image.height * scale))), Image.Resampling.LANCZOS)


def check_pixels(width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise BadRow(f"has {width:,} by {height:,} pixels, over the limit of {MOST_PIXELS:,}. Save a smaller copy")


def thumbnail(image: Image.Image) -> str:
    """Return a small JPEG copy, in base64."""
    small = ImageOps.contain(image, (_THUMBNAIL, _THUMBNAIL)) if max(image.size) > _THUMBNAIL else image
    small.save(file := io.BytesIO(), "JPEG")
    return base64.b64encode(file.getvalue()).decode()


def as_data_url(image: Image.Image) -> str:
    as_rgb(image).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _is_pdf(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() == ".pdf" or file.read(5) == b"%PDF-"


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            yield image
    except BadRow:
        raise
    except Image.DecompressionBombError:
        raise BadRow(f"has far more pixels than the limit of {MOST_PIXELS:,}. Save a smaller copy") from None
    except UnidentifiedImageError:
        raise BadRow(f"is damaged, or in none of the formats {', '.join(_FORMATS)}. Save it again as PNG") from None
    except Exception as error:  # each of Pillow's decoders has its own errors
        raise BadRow(f"is damaged or cut short ({first_line(error)}). Copy it again") from None
