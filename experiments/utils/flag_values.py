"""Converts the text of free-form flags to the arguments of other libraries."""


def parse_scalar(text: str) -> bool | int | str:
    """Returns `text` as a bool if it is true or false, as an int if it is decimal, or unchanged.

    Example:
        >>> [parse_scalar(text) for text in ("False", "8", "16G")]
        [False, 8, '16G']
    """
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    return int(text) if text.isdecimal() else text
