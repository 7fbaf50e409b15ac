"""What a signal does to a command that delivers once and exits."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from postroom.cli.terminal import warn
from postroom.outbox.blocking import core_of
from postroom.outbox.service import Service

STOPPING = "stopping, once attempts that may have sent their mail have their answer"

_ENDING = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGINT", "SIGHUP")]


@contextmanager
def winding_down_on_signals(service: Service) -> Iterator[None]:
    """Stops delivery and lets the command go on, so that it still says what happened."""

    def wind_down(*_: object) -> None:
        core_of(service).stop_workers()
        # The terminal may have gone, or the signal have come in the middle of another line.
        with suppress(OSError, RuntimeError):
            warn(STOPPING)

    with ExitStack() as stack:
        for number in filter(_is_ours_to_answer, _ENDING):
            stack.callback(signal.signal, number, signal.signal(number, wind_down))
        yield


def _is_ours_to_answer(number: signal.Signals) -> bool:
    """Not under `nohup`, nor in a program that runs a command and has handlers of its own."""
    is_untouched = signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)
    return is_untouched and threading.current_thread() is threading.main_thread()
