"""Read TOML with the library that also edits it."""

from typing import Any


def loads(text: str) -> dict[str, Any]:
    """Raises ValueError."""
    # Imported here, because a restore and a node without a config file do without it.
    import tomlkit.exceptions

    try:
        return tomlkit.parse(text).unwrap()
    except (tomlkit.exceptions.TOMLKitError, RecursionError) as error:
        raise ValueError(str(error)) from None
