"""Messages go to the logger "cvxcases", at level INFO.

With `verbose=True` they must appear even if the application has not configured logging. They then go to a handler on
standard output that is not attached to any logger, so that no level or handler changes in the process.
"""

import logging
import sys

LOGGER = logging.getLogger("cvxcases")


def is_logging_enabled(verbose: bool) -> bool:
    return verbose or LOGGER.isEnabledFor(logging.INFO)


def log_message(message: str, verbose: bool) -> None:
    if LOGGER.isEnabledFor(logging.INFO) and LOGGER.hasHandlers():
        LOGGER.info("%s", message)
    elif verbose:
        record = LOGGER.makeRecord(LOGGER.name, logging.INFO, __file__, 0, "%s", (message,), None)
        logging.StreamHandler(sys.stdout).handle(record)
