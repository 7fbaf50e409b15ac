"""The elementary moves of a delivery, and what the passing of time does to it.

Results, time and operators' changes are all made of these moves. Each function returns the changed
delivery with its event, and the store checks that against the table in `model.delivery`.
"""

import re
from collections.abc import Container
from dataclasses import replace

from postroom.model.address_grammar import domain_of
from postroom.model.attempt import DeliveryPolicy, Stop
from postroom.model.delivery import HELD, NO_ROUTE, Delivery, Mark, Reason, Status, Step, Steps
from postroom.model.dsn import Notify
from postroom.model.message import OnUnknown
from postroom.model.provider import request_of
from postroom.model.repeats import RepeatTerms
from postroom.model.route import provider_of
from postroom.model.values import HOUR, MINUTE, Instant, Span, earliest
from postroom.policy.routing import skips_deferring_route


def retry_delay(failures: int, shortest: Span, longest: Span, draw: float) -> Span:
    """Doubles with each failure, and is cut to 50–100% by `draw`, which lies in [0, 1]."""
    ceiling = min(longest, shortest << min(max(failures - 1, 0), 62))
    return max(1, round(ceiling * (1 + draw) / 2))


def warn_at(delivery: Delivery, policy: DeliveryPolicy) -> Instant | None:
    """When a sender without a receipt is told that its mail is late (RFC 3464, "delayed").

    Steps may call for the warning again and again. The store sends only the first for each mail.
    """
    is_wanted = policy.warn_after and delivery.wants(Notify.DELAY)
    return delivery.first_due_at + policy.warn_after if is_wanted else None


def while_deferred(steps: Steps, policy: DeliveryPolicy, now: Instant) -> Steps:
    """If the steps leave the delivery waiting for a later attempt, warns or sets the time to."""
    if not steps or (last := steps[-1]).delivery.status is not Status.QUEUED:
        return steps
    at = warn_at(last.delivery, policy)
    if at is None or last.delivery.due_at <= now:
        return steps
    return [*steps[:-1], last._replace(warn=True) if at <= now else _reviewed_by(last, at)]


def while_due(
    before: Delivery, step: Step, is_blocked: bool, policy: DeliveryPolicy, now: Instant
) -> Step:
    """The same as `while_deferred`, for a step that puts a delivery in its queue."""
    if (at := warn_at(before, policy)) is None:
        return step
    if now < at:
        return _reviewed_by(step, at)
    has_waited_in_vain = before.queue is not None and (before.review_at or 0) > at
    if is_blocked or has_waited_in_vain:
        return step._replace(warn=True)
    # It may be about to leave, as when no worker has run for hours.
    return _reviewed_by(step, now + MINUTE)


def _reviewed_by(step: Step, at: Instant) -> Step:
    delivery = step.delivery
    return step._replace(delivery=replace(delivery, review_at=earliest(delivery.review_at, at)))


Details = dict[str, object]


RETRY_WAITS = (1, 5, 30, 240, 1440)
"""How long `on_unknown="retry"` waits after each unknown outcome, in multiples of `retry_min`."""


def give_up_at(delivery: Delivery, policy: DeliveryPolicy) -> Instant:
    if not policy.give_up_by_domain:
        return delivery.first_due_at + policy.give_up
    own = policy.give_up_by_domain.get(domain_of(delivery.address), policy.give_up)
    return delivery.first_due_at + own


def is_too_late(delivery: Delivery, now: Instant) -> bool:
    return delivery.meta.send_before is not None and delivery.meta.send_before <= now


def is_in_doubt(delivery: Delivery) -> bool:
    """Whether proof that the mail left would settle it, and call off a waiting resend."""
    is_resend = delivery.status is Status.QUEUED and bool(delivery.unconfirmed)
    return delivery.status is Status.UNKNOWN or is_resend


def wait(delivery: Delivery, until: Instant, reason: Reason | None = None) -> Delivery:
    """Defers the delivery. It is routed when it falls due, by the settings of that moment."""
    review_at = earliest(until, delivery.meta.send_before)
    return replace(_released(delivery, Status.QUEUED, review_at, reason), due_at=until)


def lease(
    delivery: Delivery, token: str, destination: str, policy: DeliveryPolicy, now: Instant
) -> None:
    """Changes `delivery` in place, to avoid a copy for each mail."""
    delivery.status, delivery.review_at, delivery.queue = Status.SENDING, now + policy.lease, None
    delivery.destination, delivery.token = destination, token
    # Mail that was reserved for its sender is taken before it is due.
    delivery.due_at, delivery.first_due_at = (
        min(delivery.due_at, now),
        min(delivery.first_due_at, now),
    )


def sent(delivery: Delivery, details: Details, reason: Reason | None = None) -> Step:
    return _with_event(_released(delivery, Status.SENT, None, reason), details)


def unknown(
    delivery: Delivery, policy: DeliveryPolicy, reason: Reason | None, details: Details
) -> Step:
    # When its time is up, sensitive content is erased and a sender without a receipt is told.
    needs_review = delivery.meta.sensitive or delivery.wants(Notify.FAILURE)
    review_at = time_up_at(delivery, policy) if needs_review else None
    return _with_event(_released(delivery, Status.UNKNOWN, review_at, reason), details)


def time_up_at(delivery: Delivery, policy: DeliveryPolicy) -> Instant:
    give_up, send_before = give_up_at(delivery, policy), delivery.meta.send_before
    return give_up if send_before is None else min(give_up, send_before)


def hold(
    delivery: Delivery, policy: DeliveryPolicy, reason: Reason | None, details: Details
) -> Step:
    """Makes it `unknown` with no attempt to follow. If retries end so, the sender is told now."""
    held = unknown(delivery, policy, reason, details)
    # Whoever cancels it knows that it may have arrived.
    if not tells_sender_on_hold(delivery, policy) or reason is Reason.CANCELLED:
        return held
    if not delivery.meta.sensitive:
        held = held._replace(delivery=replace(held.delivery, review_at=None))
    return held._replace(report=True)


def tells_sender_on_hold(delivery: Delivery, policy: DeliveryPolicy) -> bool:
    return delivery.wants(Notify.FAILURE) and on_unknown(delivery, policy) is OnUnknown.RETRY


def end(
    delivery: Delivery,
    status: Status,
    policy: DeliveryPolicy,
    reason: Reason | None,
    details: Details,
) -> Step:
    """Ends it unsent. If an earlier attempt may have arrived, it is held as `unknown` instead."""
    if delivery.unconfirmed:
        return hold(delivery, policy, reason or Reason.REJECTED, {**details, "would_be": status})
    ended = _with_event(_released(delivery, status, None, reason), details)
    is_failure = status in (Status.REJECTED, Status.REFUSED)
    return ended._replace(report=is_failure and delivery.wants(Notify.FAILURE))


def bounce(delivery: Delivery, details: Details) -> Step:
    # The bounce came to our return path, so the sender has not seen it.
    bounced = _with_event(_released(delivery, Status.BOUNCED, None, None), details)
    return bounced._replace(report=delivery.wants(Notify.FAILURE))


def why_barred(delivery: Delivery, policy: DeliveryPolicy, now: Instant) -> Stop | None:
    """A repeated request is exempt, since it is harmless only with the same recipients.

    An SMTP server knows a second copy for each recipient, so there any of them can be left out.
    """
    until = delivery.suppressed_until
    if delivery.same_route and pending_terms(delivery) is None:
        return None
    if until is not None and until > now and policy.is_governed(delivery):
        return Stop.SUPPRESSED
    return Stop.UNSUBSCRIBED if delivery.has_unsubscribed else None


def abandon(delivery: Delivery, details: Details) -> Step:
    return _with_event(_released(delivery, Status.CANCELLED, None, Reason.ABANDONED), details)


def expire(delivery: Delivery, policy: DeliveryPolicy) -> Step:
    return end(delivery, Status.EXPIRED, policy, Reason.SEND_BEFORE, {})


def give_back(delivery: Delivery, policy: DeliveryPolicy, now: Instant) -> Step:
    """Returns an attempt's delivery as it was. Nothing was sent, and no attempt is spent."""
    if is_too_late(delivery, now):
        return expire(delivery, policy)
    return Step(wait(delivery, delivery.due_at))


def lose_answer(
    delivery: Delivery,
    policy: DeliveryPolicy,
    now: Instant,
    again_at: Instant,
    reason: Reason,
    details: Details,
) -> Steps:
    """The running attempt may have delivered it. Records that, and repeats it if that is safe.

    Otherwise `on_unknown` applies.
    """
    assert delivery.token is not None
    doubted = replace(delivery, unconfirmed=(*delivery.unconfirmed, delivery.token))
    is_repeat_safe = delivery.mark is Mark.REPEAT_SAFE
    if (terms := _terms_of(delivery, delivery.token)) is not None:
        is_repeat_safe = now < terms.until
        if not is_repeat_safe:
            details = {**details, "not_repeated": "too_late"}
    if not is_repeat_safe or now >= give_up_at(delivery, policy) or is_too_late(delivery, now):
        return follow_on_unknown(doubted, policy, now, again_at, reason, details)
    recorded = unknown(doubted, policy, reason, details)
    again = wait(replace(recorded.delivery, same_route=True), again_at, reason)
    return [recorded, Step(again, Status.QUEUED, {"action": "repeat"})]


def follow_on_unknown(
    delivery: Delivery,
    policy: DeliveryPolicy,
    now: Instant,
    resend_at: Instant,
    reason: Reason,
    details: Details,
) -> Steps:
    """Records the unknown outcome, and then holds or resends, as `on_unknown` says."""
    delivery = replace(delivery, same_route=False)
    # A provider makes one copy of all the attempts at one request.
    unknowns = len(set(map(request_of, delivery.unconfirmed)))
    choice, deadline, again_at = on_unknown(delivery, policy), give_up_at(delivery, policy), None
    if choice is OnUnknown.RESEND and unknowns == 1:
        again_at = resend_at
    elif choice is OnUnknown.RETRY and unknowns <= len(RETRY_WAITS) and now < deadline:
        again_at = min(now + RETRY_WAITS[unknowns - 1] * policy.retry_min, deadline)
    if again_at is None or is_too_late(delivery, now):
        return [hold(delivery, policy, reason, details)]
    recorded = unknown(delivery, policy, reason, details)
    again = wait(recorded.delivery, again_at, reason)
    return [recorded, Step(again, Status.QUEUED, {"action": "resend"})]


def on_unknown(delivery: Delivery, policy: DeliveryPolicy) -> OnUnknown:
    for choice in (delivery.meta.on_unknown, policy.on_unknown):
        if choice is not OnUnknown.AUTO:
            return choice
    return OnUnknown.HOLD if delivery.meta.provenance.source.gives_receipt else OnUnknown.RETRY


def _released(
    delivery: Delivery, status: Status, review_at: Instant | None, reason: Reason | None
) -> Delivery:
    released = delivery.copy()
    released.status, released.review_at, released.reason = status, review_at, reason
    released.queue, released.token, released.mark = None, None, Mark.NONE
    return released


def _with_event(delivery: Delivery, details: Details) -> Step:
    if delivery.reason is not None:
        details = {**details, "reason": delivery.reason}
    return Step(delivery, delivery.status, details)


# Idempotent retries, at a provider that knows a request by its key and forgets the key after a day.
# There, an attempt's token starts with the name of its request: the time and the token of the first
# attempt. That name is the idempotency key, and `Delivery.unconfirmed` keeps it.
#
# An SMTP server that drops second copies knows a mail by its bytes instead. There the request's
# name is the first attempt's plain token, and `Delivery.repeat_terms` has the rest.

KEY_LIFETIME = 23 * HOUR
"""Resend keeps a key for 24 hours. The last hour is left for slow requests and wrong clocks."""

_BEGAN = re.compile(r"([0-9a-f]+)-")


def is_keyed(destination: str | None) -> bool:
    provider = provider_of(destination)
    return provider is not None and provider.is_idempotent


def first_token(token: str, now: Instant) -> str:
    return f"{now:x}-{token}"


def repeat_token(token: str, request: str) -> str:
    return f"{request}+{token}"


def unconfirmed_beside(delivery: Delivery, token: str, now: Instant) -> tuple[str, ...]:
    """The tokens that stay unconfirmed when this attempt's request has been accepted."""
    terms = _terms_of(delivery, token)
    if not _BEGAN.match(token) and (terms is None or terms.until <= now):
        # The server may have forgotten the other attempts, and its 250 does not tell.
        return tuple(each for each in delivery.unconfirmed if each != token)
    return tuple(each for each in delivery.unconfirmed if request_of(each) != request_of(token))


def _terms_of(delivery: Delivery, token: str) -> RepeatTerms | None:
    terms = delivery.repeat_terms
    return terms if terms is not None and terms.request == request_of(token) else None


def pending_terms(delivery: Delivery) -> RepeatTerms | None:
    """The terms on which it is to be repeated over SMTP, if it is."""
    is_pending = delivery.same_route and delivery.unconfirmed
    return _terms_of(delivery, delivery.unconfirmed[-1]) if is_pending else None


def has_outlived_terms(delivery: Delivery, token: str, now: Instant) -> bool:
    terms = _terms_of(delivery, token)
    return terms is not None and terms.until <= now


def pending_request(delivery: Delivery) -> str | None:
    """The request that it is to be repeated in, if any."""
    is_pending = delivery.same_route and delivery.unconfirmed and is_keyed(delivery.destination)
    return request_of(delivery.unconfirmed[-1]) if is_pending else None


def repeat_deadline(delivery: Delivery) -> Instant | None:
    if (terms := pending_terms(delivery)) is not None:
        return terms.until
    if (request := pending_request(delivery)) is None:
        return None
    began = _BEGAN.match(request)
    return int(began[1], 16) + KEY_LIFETIME if began else 0


def repeat_has_lapsed(delivery: Delivery, now: Instant) -> bool:
    until = repeat_deadline(delivery)
    return until is not None and until <= now


def cancel_repeat(delivery: Delivery, policy: DeliveryPolicy, now: Instant, why: str) -> Steps:
    """A repeat would no longer be harmless, so `on_unknown` applies after all."""
    details: Details = {"destination": delivery.destination, "not_repeated": why}
    again_at = min(delivery.due_at, now)
    return follow_on_unknown(delivery, policy, now, again_at, Reason.NO_ANSWER, details)


def review(
    delivery: Delivery, policy: DeliveryPolicy, blocked: Container[str], now: Instant
) -> Steps:
    """For a delivery whose `review_at` has come. `blocked` queues have only paused destinations."""
    if delivery.status is Status.SENDING:
        return rescue(delivery, policy, now)
    if delivery.status is Status.QUEUED:
        if repeat_has_lapsed(delivery, now):
            return cancel_repeat(delivery, policy, now, "too_late")
        if pending_terms(delivery) and _has_lost_route(delivery, policy):
            return cancel_repeat(delivery, policy, now, "route_changed")
        if delivery.due_at > now and not is_too_late(delivery, now):
            # Only its delay warning has come due.
            review_at = earliest(delivery.due_at, delivery.meta.send_before)
            waiting = Step(replace(delivery, review_at=review_at))
            return while_deferred([waiting], policy, now)
        return [line_up(delivery, policy, blocked, now)]
    # It is unknown and out of time. With no review to come, its sensitive content is erased.
    was_told = delivery.meta.sensitive and tells_sender_on_hold(delivery, policy)
    report = delivery.wants(Notify.FAILURE) and not was_told
    return [Step(replace(delivery, review_at=None), report=report)]


def _has_lost_route(delivery: Delivery, policy: DeliveryPolicy) -> bool:
    return not delivery.meta.suspended and policy.queue_of(delivery).startswith(HELD)


def line_up(
    delivery: Delivery, policy: DeliveryPolicy, blocked: Container[str], now: Instant
) -> Step:
    """Puts due mail in its queue, unless it is out of time."""
    if is_too_late(delivery, now):
        return expire(delivery, policy)
    queue = policy.queue_of(delivery)
    can_go_back = skips_deferring_route(queue)
    if can_go_back and queue in blocked:
        # The spare has failed since, and the route that deferred the mail may take it now.
        queue, can_go_back = policy.queue_of(replace(delivery, queue=None)), False
    unrouted = queue.startswith(NO_ROUTE)
    review_at = give_up_at(delivery, policy)
    if review_at <= now:
        if unrouted or queue in blocked:
            why = Reason.NO_ROUTE if unrouted else Reason.PAUSED
            return end(delivery, Status.REJECTED, policy, why, {})
        # Its destination is open, so it gets one more attempt.
        review_at = now + MINUTE
    if can_go_back:
        review_at = min(review_at, now + max(policy.retry_min, MINUTE))
    reason = None if delivery.reason == Reason.NO_ROUTE else delivery.reason
    # Mail that stood aside gets its place back, so that it is tried as soon as the route works.
    due_at = delivery.first_due_at if reason == Reason.ROUTE_REFUSED else delivery.due_at
    lined_up = Step(
        replace(
            delivery,
            due_at=due_at,
            queue=queue,
            review_at=earliest(review_at, delivery.meta.send_before, repeat_deadline(delivery)),
            reason=Reason.NO_ROUTE if unrouted else reason,
        )
    )
    return while_due(delivery, lined_up, queue in blocked, policy, now)


def rescue(delivery: Delivery, policy: DeliveryPolicy, now: Instant) -> Steps:
    """For a delivery whose worker is gone."""
    if delivery.mark is Mark.NONE:
        return [give_back(delivery, policy, now)]
    # Any reply on the row belongs to an earlier attempt, and would mislead.
    lost = replace(delivery, attempts=delivery.attempts + 1, last_attempt_at=now, reply=None)
    details: Details = {"destination": delivery.destination}
    steps = lose_answer(lost, policy, now, lost.due_at, Reason.LEASE_EXPIRED, details)
    return while_deferred(steps, policy, now)
