"""The options that say how images and videos are shown to the model, and whether its vision tower is trained."""

from typing import Annotated, Any, Literal

from pydantic import Field

from longspan.options.group import Group, option

MOST_PIXELS = 80_000_000  # in one image or frame of a file. An A3 page at 600 dpi has 70 million


class ViewOptions(Group):
    """How the model sees a file. A checkpoint remembers these, and `infer` and `eval` use them again."""

    read_pdf: Literal["text", "pages"] = option(
        "text", "Whether a PDF is read as its text, or as images of its pages. pages needs a vision-language model."
    )
    max_pixels: Annotated[int, Field(ge=2**10, le=MOST_PIXELS)] | None = option(
        None,
        "Shrink each image, page and video frame to at most this many pixels. Default: images keep their size, a "
        "PDF's page gets 2,000,000, and a frame up to 600,000.",
    )
    video_fps: Annotated[float, Field(gt=0, le=1000)] = option(2.0, "Frames to take from each second of a video.")
    video_max_frames: Annotated[int, Field(ge=2, le=2**16)] = option(
        128, "The most frames to take from one video. They are spread evenly over its whole length."
    )


def view_of(options: ViewOptions) -> dict[str, Any]:
    return {name: getattr(options, name) for name in ViewOptions.model_fields}


class TowerOptions(Group):
    freeze_vit: bool = option(
        True, "Keep the vision tower as it is. false: train it too, with LoRA or in full, as --tuner_type says."
    )
    freeze_aligner: bool = option(
        True, "Keep the aligner as it is, which maps the vision tower's output to tokens. false: train it too."
    )


class ImageOptions(TowerOptions, ViewOptions):
    """The group that the help shows. ViewOptions comes last, because pydantic lists the last base's fields first."""
