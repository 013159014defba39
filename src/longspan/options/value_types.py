"""The types of options' values, with how each is read from text and checked."""

import json
import os
import re
import unicodedata
from collections import Counter
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    PositiveInt,
    TypeAdapter,
)
from pydantic_core import PydanticCustomError

from longspan.utils.errors import Refused
from longspan.utils.text import did_you_mean


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


def as_several(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def from_json(value: Any) -> Any:
    """Read a JSON object. It may still have a shell's single quotes, as from a web form or Windows' cmd."""
    if not (isinstance(value, str) and (found := re.fullmatch(r"('?)(\{.*)\1", value.strip(), re.DOTALL))):
        return value
    try:
        return json.loads(found[2], object_pairs_hook=_once_each)
    except RecursionError:
        raise PydanticCustomError("depth", "Input should be nested less deeply") from None


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise PydanticCustomError("repeated", "Input should have the key {key} once", {"key": key})
    return dict(pairs)


def _checked_text(text: str) -> str:
    """Refuse text with bytes that are not UTF-8. Python turns them into lone surrogates, which tokenizers reject."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise PydanticCustomError("text", "Input should be text, and it has a byte that is not UTF-8") from None
    return text


def spelled(**spellings: object) -> BeforeValidator:
    return BeforeValidator(lambda value: spellings.get(str(value).removeprefix("torch."), value))


def to_bytes(size: str) -> int:
    """Convert a size to bytes: 24GiB is 24 x 2^30, and 24GB is 24 x 10^9."""
    return TypeAdapter(ByteSize).validate_python(size)


def _checked_size(size: str) -> str:
    with suppress(ValueError):
        if to_bytes(size) >= 2**20:
            return size
    raise PydanticCustomError("size", "Input should be a size with its unit, such as 24GiB")


def plain_digits(value: Any) -> Any:
    """Replace the full-width digits and signs that a Chinese or Japanese keyboard types."""
    if isinstance(value, list):
        return list(map(plain_digits, value))
    return unicodedata.normalize("NFKC", value) if isinstance(value, str) else value


_GROUPED = r"[1-9][0-9]{0,2}(?:[, _][0-9]{3})+"
_LENGTH = re.compile(rf"({_GROUPED}|-?[0-9_]{{1,30}}(?:\.0)?)|([0-9]{{1,9}}(?:\.[0-9]{{1,2}})?) ?([kKmM])")


def _as_length(value: Any) -> Any:
    """Read 32768, 32,768 or 32k. As in models' names, k is 1024 and M is 1024k. 32.000 is refused: it may mean 32."""
    if not isinstance(value, str):
        return value
    if found := _LENGTH.fullmatch(plain_digits(value).strip()):
        whole, number, unit = found.groups()
        return re.sub("[, ]", "", whole) if whole else round(float(number) * 1024 ** (2 if unit in "mM" else 1))
    raise PydanticCustomError("length", "Input should be a number of tokens, such as 32768 or 32k")


def _as_lengths(value: Any) -> list[Any]:
    """Split text into lengths at spaces and at those commas that cannot mark thousands."""
    lengths = []
    for each in as_several(value):
        if not isinstance(each, str):
            lengths.append(each)
            continue
        for word in (word.strip(",") for word in re.split(r"[\s;\u3001]+", plain_digits(each))):
            if re.fullmatch("[1-9][0-9]{2}(,[1-9][0-9]{2})+", word):
                readings = {"one": word.replace(",", ""), "several": word.replace(",", " ")}
                raise PydanticCustomError("lengths", "Input should be {one} for one length, or {several}", readings)
            lengths += [word] if re.fullmatch(_GROUPED, word) else filter(None, word.split(","))
    return lengths


def _whole_above_one(number: float) -> float:
    if number > 1 and number % 1:
        raise PydanticCustomError("steps", "Input should be a whole number, or a share below 1")
    return number


def checked_encoding(name: str) -> str:
    try:
        b"a".decode(name, "ignore")
    except LookupError:
        raise PydanticCustomError(
            "encoding", "Input should be an encoding that Python knows, such as gb18030"
        ) from None
    return name


Size = Annotated[str, BeforeValidator(str), AfterValidator(_checked_size)]
Text = Annotated[str, AfterValidator(_checked_text)]
PathText = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]
Several = Annotated[list[PathText], BeforeValidator(as_list)]
Length = Annotated[PositiveInt, BeforeValidator(_as_length)]  # a number of tokens
Lengths = Annotated[list[Length], BeforeValidator(_as_lengths)]
LARGEST_FACTOR = 1e30  # PyTorch converts factors such as the learning rate to float32, so they must fit in one
Factor = Annotated[float, Field(gt=0, le=LARGEST_FACTOR)]
RankCount = Annotated[int, Field(gt=0, le=2**16)]
Share = Annotated[float, Field(ge=0, lt=1)]
Dtype = Annotated[
    Literal["auto", "bfloat16", "float16", "float32"],
    spelled(bf16="bfloat16", bfloat16="bfloat16", fp16="float16", float16="float16", fp32="float32", float32="float32"),
]
AttnImpl = Annotated[
    Literal["auto", "flash_attention_2", "flash_attention_3", "flash_attention_4", "cudnn", "sdpa", "eager"],
    spelled(flash_attn="flash_attention_2"),
]
RopeScaling = Annotated[Literal["linear", "dynamic", "yarn", "none"] | dict[str, Any], BeforeValidator(from_json)]
Schedule = Literal[
    "cosine",
    "linear",
    "constant",
    "constant_with_warmup",
    "cosine_with_restarts",
    "polynomial",
    "inverse_sqrt",
    "cosine_with_min_lr",
    "cosine_warmup_with_min_lr",
    "warmup_stable_decay",
]
Strategy = Annotated[Literal["steps", "epoch", "no"], spelled(**{"False": "no"})]  # YAML reads `no` as false
StepsOrShare = Annotated[float, Field(ge=0, le=2**53), AfterValidator(_whole_above_one)]
Tracker = Literal["tensorboard", "wandb", "swanlab", "mlflow", "none"]
LossScale = Literal[
    "default",
    "last_round",
    "all",
    "ignore_empty_think",
    "default+ignore_empty_think",
    "last_round+ignore_empty_think",
    "all+ignore_empty_think",
]


_ROPE_KEYS = ("rope_type", "type", "factor", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
# Keys that some model families read, whatever the type of scaling.
_ROPE_KEYS_OF_FAMILIES = (
    *("mrope_section", "mrope_interleaved", "interleaved", "llama_4_scaling_beta", "max_position_embeddings"),
    *("alpha", "short_mscale", "long_mscale"),
)
_ROPE_KEYS_BY_TYPE = {
    "linear": (),
    "dynamic": (),
    "proportional": (),
    "yarn": ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    "longrope": ("attention_factor", "short_factor", "long_factor"),
    "llama3": ("low_freq_factor", "high_freq_factor"),
}


def check_rope_keys(rope: dict[str, Any]) -> None:
    """Refuse unknown keys in the user's --rope_scaling. Do not use this on a checkpoint, whose model may add keys."""
    kind = str(rope.get("rope_type", rope.get("type")))
    if (
        kind not in _ROPE_KEYS_BY_TYPE
    ):  # an unknown type is refused later, with the model, unless transformers supports it
        return
    known = [*_ROPE_KEYS, *_ROPE_KEYS_BY_TYPE[kind], *_ROPE_KEYS_OF_FAMILIES]
    for key in sorted(rope.keys() - known):
        remedy = did_you_mean(key, known) or " Remove it."
        raise Refused(f"--rope_scaling has the key {key!r}, which {kind} scaling does not read.{remedy}")
