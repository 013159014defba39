"""The two errors whose message is written for the user: each gives a cause and a remedy."""


class Refused(ValueError):
    """The input or the settings cannot be used. The command exits with status 2."""


class Failed(RuntimeError):
    """Work began and could not go on. The command exits with status 1."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in a message of ours."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
