"""Log set-up."""

import logging
from contextlib import suppress
from typing import TextIO

import structlog
from structlog.typing import Processor

from connector_codex.cli.config.flags import LogFormat


class _LossyLogger(structlog.WriteLogger):
    """A logger that drops the lines that it cannot write, so that a full disk ends no peer."""

    def msg(self, message: str) -> None:
        with suppress(OSError):
            super().msg(message)

    debug = info = warning = error = msg


def log_to(stream: TextIO, style: LogFormat | None = None, level: int = logging.INFO) -> None:
    style = style or (LogFormat.CONSOLE if stream.isatty() else LogFormat.JSON)
    renderer: Processor
    if style is LogFormat.JSON:
        renderer = structlog.processors.JSONRenderer()
    else:
        # Quoting every value keeps a remote id from holding an escape sequence.
        renderer = structlog.dev.ConsoleRenderer(
            colors=stream.isatty(),
            repr_native_str=True,
            exception_formatter=structlog.dev.plain_traceback,
        )
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            # Plain tracebacks only: the rich ones print local variables, and so messages.
            structlog.processors.format_exc_info,
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _LossyLogger(stream),
    )
