"""Small pieces that many tests are written in."""

import threading
import time


def mail(**changes):
    return {
        "sender": "shop@example.test",
        "to": "kari@x.test",
        "subject": "Your invoice",
        "text": "Thank you.",
        **changes,
    }


def statuses(outbox, receipt):
    return [recipient.status for recipient in outbox.get(receipt.id).recipients]


def only_recipient(outbox, receipt):
    [recipient] = outbox.get(receipt.id).recipients
    return recipient


def history(outbox, receipt):
    return [event.type for event in outbox.events(receipt.id)]


def eventually(condition, seconds=30):
    """Waits for another thread or process, and returns what `condition` then gives."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return found


def count_down(left, seconds=60):
    """Waits until `left()` is 0. Only a standstill fails, since the pace is the machine's."""
    last = None
    while count := left():
        if count != last:
            last, deadline = count, time.monotonic() + seconds
        assert time.monotonic() < deadline, f"{count} are left, and have been for {seconds} s"
        # Asking all the while would take the processor from those who do the work.
        time.sleep(0.05)


class Hold:
    """Blocks its caller, such as a scripted peer, until the test lets go."""

    def __init__(self, then=None):
        self._then = then
        self._arrivals = threading.Semaphore(0)
        self._released = threading.Event()

    def __call__(self, *arguments):
        self._arrivals.release()
        self._released.wait(60)
        return self._then

    def wait_until_reached(self, times=1):
        for _ in range(times):
            assert self._arrivals.acquire(timeout=30), "nothing reached the hold"

    def release(self):
        self._released.set()
