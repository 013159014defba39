"""Keys and values that stand for something which is not read: a picture, a recording, or a document in another file."""

import re
from typing import Any

from longspan.dataset.reading.values import as_structure, is_blank

_MEDIA_KEY = re.compile(
    r"(^|_)(images?|imgs?|pictures?|photos?|screenshots?|videos?|audios?|pixel_values|input_features)"
    r"_?([0-9]*|urls?|uris?|paths?|files?|names?|filenames?|bytes|data|base64|b64|grid_thw|embeds|features)$"
)
_MEDIA_FILE = "png|jpe?g|gif|webp|bmp|tiff?|heic|mp[34]|mov|avi|mkv|webm|wav|flac|ogg|m4a"
_TEXT_FILE = "pdf|docx?|odt|rtf|txt|md|markdown|html?|epub|pptx?|xlsx?|eml"
_MOST_WORDS = 10  # in a file's name. More make a sentence that happens to end in one


def is_media(key: str, value: Any) -> bool:
    """By its name, or by the file that it names. A count or a switch, such as `has_image`, is none."""
    if isinstance(value, bool | int | float) or (isinstance(value, str) and _is_number_or_switch(value)):
        return False
    return (bool(_MEDIA_KEY.search(key)) and not is_blank(as_structure(value))) or _names_file(value, _MEDIA_FILE)


def names_document(value: Any) -> bool:
    """Whether it is only a document's file name or web address."""
    is_address = isinstance(value, str) and re.fullmatch(r"\s*(https?|s3|gs|file)://\S+\s*", value)
    return bool(is_address) or _names_file(value, f"{_TEXT_FILE}|{_MEDIA_FILE}")


def _names_file(value: Any, endings: str) -> bool:
    if isinstance(value := as_structure(value), list):
        return bool(value) and all(isinstance(each, str) and _names_file(each, endings) for each in value)
    found = isinstance(value, str) and re.fullmatch(rf"\s*(.{{1,400}}\.({endings}))\s*", value, re.IGNORECASE)
    return bool(found and len(found[1].split()) <= _MOST_WORDS)


def _is_number_or_switch(cell: str) -> bool:
    return cell.isdigit() or cell.lower() in ("true", "false", "yes", "no")
