"""The proxy's log on stderr: text, or one JSON object a line."""

import logging

from warmpod.api.settings import Settings


def configure(settings: Settings) -> None:
    handler = logging.StreamHandler()
    if settings.log_format == "json":
        from pythonjsonlogger.msgspec import MsgspecFormatter

        names = {"levelname": "level", "name": "logger"}
        fields = "%(levelname)s %(name)s %(message)s"
        handler.setFormatter(MsgspecFormatter(fields, rename_fields=names, timestamp="time"))
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("warmpod").setLevel(settings.log_level.upper())
