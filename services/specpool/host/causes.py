"""Quoting a library's error within a line of our own."""


def first_line(error: BaseException) -> str:
    """The first line of its text, or the name of its class if it has no text."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]
