"""What becomes of waiting mail when another store has had it too, and may have sent it."""

from postroom.model.attempt import Rules
from postroom.model.delivery import Delivery, Reason, Step
from postroom.model.status import Status
from postroom.model.time import Instant
from postroom.model.value import changed
from postroom.policy import moves


def restore(
    delivery: Delivery, send_at: Instant | None, reason: Reason, rules: Rules, now: Instant
) -> Step:
    """For one that is queued or sending. It is held whatever its `on_unknown` says."""
    if _is_still_to_come(delivery, send_at, now):
        return Step(delivery, Status.QUEUED, {"action": reason})
    # The reason stands in for a token. No attempt has it, so no late answer clears this doubt.
    doubts = [*delivery.doubts, reason.value]
    if delivery.mark and delivery.token is not None:
        doubts.append(delivery.token)
    # `give_up` starts anew, or an old export's senders would get reports before anyone had looked.
    doubted = changed(delivery, doubts=tuple(dict.fromkeys(doubts)), first_due_at=now)
    return moves.unknown(doubted, rules, reason, {})


def _is_still_to_come(delivery: Delivery, send_at: Instant | None, now: Instant) -> bool:
    is_untried = delivery.status is Status.QUEUED and delivery.last_attempt_at is None
    return is_untried and send_at is not None and now < min(send_at, delivery.due_at)
