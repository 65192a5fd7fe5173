"""Sets up structlog. Modules log through `structlog.get_logger()`, and never the text of a prompt or an answer."""

import logging
import sys

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger


def configure_logs(service: str, level: str = "info") -> None:
    """Sends this process's logs, its libraries' included, to stderr: lines for people on a terminal, else JSON."""
    threshold = logging.getLevelNamesMapping()[level.upper()]

    def add_service(_logger: WrappedLogger, _method: str, event: EventDict) -> EventDict:
        return {"service": service, **event}

    common: list[Processor] = [add_service, structlog.processors.add_log_level]
    render: list[Processor]
    if sys.stderr.isatty():
        common.append(structlog.processors.TimeStamper(fmt="%H:%M:%S", utc=False))
        # Rich's tracebacks would print local variables, and so prompts.
        render = [structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback, sort_keys=False)]
    else:
        common.append(structlog.processors.TimeStamper(fmt="iso"))
        render = [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]

    structlog.configure(
        processors=[*common, *render],
        wrapper_class=structlog.make_filtering_bound_logger(threshold),
        # One write for each line, so that processes which share a stderr do not mix theirs.
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[*common, structlog.stdlib.add_logger_name],
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *render],
        )
    )
    logging.basicConfig(handlers=[handler], level=max(threshold, logging.WARNING), force=True)
    logging.captureWarnings(True)
