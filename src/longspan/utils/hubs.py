"""Fetching from the Hugging Face hub or ModelScope, with errors that say why a fetch failed.

ModelScope is used only with --use_hf false, never as a fallback: the same name may have another owner there.
"""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Literal, TypeVar

from huggingface_hub import constants
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from longspan.utils.errors import Refused, first_line
from longspan.utils.notices import notify

Fetched = TypeVar("Fetched")


def from_a_hub(
    what: str,
    use_hf: Literal["auto"] | bool,
    from_hugging_face: Callable[[], Fetched],
    from_modelscope: Callable[[bool], Fetched],
) -> Fetched:
    """Fetch from the hub that `use_hf` selects, and turn any failure into `Refused`.

    `what` begins the messages, as in "The model a/b". `from_modelscope(True)` must read only the local cache.
    """
    tried = f"{what} is not a local file or folder"
    if use_hf is False:
        return _from_modelscope(what, tried, from_modelscope)
    try:
        return from_hugging_face()
    except Refused:
        raise
    except Exception as error:  # huggingface_hub's errors and its HTTP library's have no common base class
        why = _why_absent(what, error)
    elsewhere = "" if use_hf is True else " If it is on ModelScope, add --use_hf false."
    raise Refused(f"{tried}, and {why}. {_remedy()}{elsewhere}")


def _from_modelscope(what: str, tried: str, fetch: Callable[[bool], Fetched]) -> Fetched:
    if not find_spec("modelscope"):
        raise Refused(f"{tried}. --use_hf false asks for ModelScope, so install longspan[modelscope].")
    try:
        return _cached_if_need_be(what, fetch)
    except Refused:
        raise
    except Exception as error:  # ModelScope's errors have no common base class
        raise Refused(f"{tried}; ModelScope did not serve it ({first_line(error)}). {_remedy()}") from error


def _why_absent(what: str, error: BaseException) -> str:
    """The reason for a failed fetch, if the name is unknown or the hub unreachable. Other causes raise `Refused`."""
    answer = next((each for each in _causes(error) if isinstance(each, HfHubHTTPError)), None)
    if constants.HF_HUB_OFFLINE:
        return "it is not in the Hugging Face cache (HF_HUB_OFFLINE is set)"
    if isinstance(answer, GatedRepoError):
        raise Refused(f"{what} is gated. Accept its terms on the Hugging Face hub, and run `hf auth login`.") from error
    if isinstance(answer, RevisionNotFoundError):
        raise Refused(f"{what} has no such revision on the Hugging Face hub. Check --model_revision.") from error
    if isinstance(answer, EntryNotFoundError):
        raise Refused(f"{what} lacks a file that is needed: {answer.response.url}. Check the name.") from error
    if isinstance(answer, RepositoryNotFoundError):
        return "the Hugging Face hub has no such name, or keeps it private"
    if answer:
        status = answer.response.status_code
        remedy = _remedy() if status in (401, 403, 404) else "Try again."
        raise Refused(
            f"{what} was not served: the Hugging Face hub answered {status} ({first_line(answer)}). {remedy} "
            "To ask ModelScope, add --use_hf false."
        ) from error
    if any(isinstance(each, ConnectionError | TimeoutError) or _is_of_transport(each) for each in _causes(error)):
        return "the Hugging Face hub cannot be reached"
    raise Refused(
        f"{what} could not be fetched: {first_line(error)}. Check the Hugging Face cache folder and its disk."
    ) from error


def _is_of_transport(error: BaseException) -> bool:
    """Whether `error` is a network error. It goes by class name, as huggingface_hub has changed its HTTP library."""
    return any(kind.__name__ == "TransportError" for kind in type(error).__mro__)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _cached_if_need_be(what: str, from_modelscope: Callable[[bool], Fetched]) -> Fetched:
    if constants.HF_HUB_OFFLINE:
        return from_modelscope(True)
    try:
        return from_modelscope(False)
    except Exception as error:
        try:
            cached = from_modelscope(True)
        except Exception:
            raise error from None
        notify(f"{what} was not served by ModelScope ({first_line(error)}), so its cached version is read.")
        return cached


def _remedy() -> str:
    if constants.HF_HUB_OFFLINE:
        return "Run the same command once on a machine with a network that shares this cache."
    return "Check the name, and run `hf auth login` if it is private."
