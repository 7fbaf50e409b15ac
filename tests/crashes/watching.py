"""What the peer and the store show of the work of other processes."""

import threading

from tests.mails import Hold, count_down, eventually


class ConnectionHold(Hold):
    """Holds one connection to the peer, and can tell when its client has hung up."""

    def __call__(self):
        # The peer gives each connection a thread, which ends with it.
        self._session = threading.current_thread()
        return super().__call__()

    def wait_until_hung_up(self):
        eventually(lambda: not self._session.is_alive())


def arrivals(peer):
    """One address for each copy, sorted."""
    return sorted(address for envelope in peer.envelopes for address in envelope)


def addresses(outbox, status=None):
    """The recipients of all mail with this status, sorted."""
    found, after = [], None
    while page := outbox.list(status, limit=500, after=after):
        found += [recipient.address for receipt in page for recipient in receipt.recipients]
        after = page[-1].id
    return sorted(found)


def wait_for_status(outbox, receipt, status):
    eventually(lambda: outbox.get(receipt.id).status == status)


def wait_until_queue_is_empty(outbox):
    def unfinished():
        counts = outbox.stats().recipients
        return counts["queued"] + counts["sending"]

    count_down(unfinished)


def wait_until_worked_off(outbox):
    wait_until_queue_is_empty(outbox)
    eventually(lambda: not outbox.has_pending_work())
