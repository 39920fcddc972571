"""A restricted unpickler for dataset files, which prevents them from executing code."""

import pickle
from typing import Any

from metacurv_jax.data.classes import to_text
from metacurv_jax.data.files import File

_ALLOWED_GLOBALS = {
    "numpy": ("ndarray", "dtype"),
    "numpy._core.multiarray": ("_reconstruct", "scalar"),
    "numpy._core.numeric": ("_frombuffer",),
    "_codecs": ("encode",),
    "__builtin__": ("bytes",),
    "collections": ("OrderedDict",),
}


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that resolves only `_ALLOWED_GLOBALS`."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.")
        if name not in _ALLOWED_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(
                f"it references {module}.{name}, which is not an allowed data type"
            )
        return bytes if module == "__builtin__" else super().find_class(module, name)


def load_pickle(file: File) -> Any:
    """Loads a pickle that contains only arrays, numbers, strings and containers.

    Args:
        file: A pickle that Python 2 or 3 wrote.

    Returns:
        The unpickled object. The keys of a top-level dictionary are converted to `str`.

    Raises:
        ValueError: If the pickle is corrupt or references any other type or function.
    """
    try:
        with file.open() as stream:
            content = _RestrictedUnpickler(stream, encoding="latin1").load()
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"Cannot load {file.location}: {error}. Use the original file.") from error
    if isinstance(content, dict):  # Some redistributed copies have `bytes` keys.
        return {to_text(key): value for key, value in content.items()}
    return content
