"""What an attempt's result does to a delivery."""

from dataclasses import replace

from postroom.model.attempt import DeliveryPolicy, DeliveryResult, Retry, Stop
from postroom.model.bad_address import mailbox_does_not_exist
from postroom.model.delivery import (
    DEFERRED,
    LATE_ANSWER,
    Delivery,
    Reason,
    Status,
    Step,
    Steps,
)
from postroom.model.results import (
    Outcome,
    Phase,
    Reply,
    Result,
    Scope,
    SuppressionReason,
    is_unsupported,
)
from postroom.model.values import MINUTE, SECOND, Instant, Span, earliest, to_span
from postroom.policy import notify, transitions
from postroom.policy.throttle import MAX_PAUSE
from postroom.policy.transitions import Details, retry_delay

_BEFORE_THE_DOT = (Phase.MAIL, Phase.RCPT, Phase.DATA)


def settle(
    delivery: Delivery,
    delivery_result: DeliveryResult,
    policy: DeliveryPolicy,
    now: Instant,
    draw: float,
) -> Steps:
    """The steps that an attempt's result makes one of its deliveries take.

    `draw` is the jitter. An attempt's recipients share it, so that they are retried together.
    """
    steps = _settle(delivery, delivery_result, policy, now, draw)
    return transitions.while_deferred(steps, policy, now)


def _settle(
    delivery: Delivery,
    delivery_result: DeliveryResult,
    policy: DeliveryPolicy,
    now: Instant,
    draw: float,
) -> Steps:
    token, results = delivery_result.attempt.token, delivery_result.results
    result = results if isinstance(results, Stop) else results[delivery.address]
    if token in delivery.unconfirmed:
        return _late(delivery, delivery_result, result, policy, now, draw)
    if _is_second_copy(delivery, delivery_result, result):
        doubted = replace(delivery, unconfirmed=(*delivery.unconfirmed, token))
        return _late(doubted, delivery_result, result, policy, now, draw)
    if _may_be_second_copy(delivery, token, result, now):
        doubted = replace(delivery, unconfirmed=(*delivery.unconfirmed, token))
        return [Step(doubted, LATE_ANSWER, {"late": True})]
    if token != delivery.token:
        if isinstance(result, Result) and _was_outrun(delivery, delivery_result, result):
            provider_id = result.provider_id or delivery.provider_id
            reply = delivery.reply or result.reply
            return [Step(replace(delivery, reply=reply, provider_id=provider_id))]
        # Either it lost its lease before the mark and sent nothing, or a retry has answered for it.
        return []
    if result is Stop.SERVER_CHANGED or result is Stop.MAIL_CHANGED:
        return _not_repeated(delivery, result, policy, now)
    if isinstance(result, Stop):
        return [_stopped(delivery, result, policy, now, draw)]
    return _answered(delivery, delivery_result, result, policy, now, draw)


def _was_outrun(delivery: Delivery, delivery_result: DeliveryResult, result: Result) -> bool:
    """Whether the provider's event has settled this attempt before its own acceptance came."""
    return (
        result.outcome is Outcome.ACCEPTED
        and delivery.status in (Status.SENT, Status.BOUNCED)
        and delivery.destination == delivery_result.attempt.destination
        and bool(
            (result.reply and not delivery.reply)
            or (result.provider_id and not delivery.provider_id)
        )
    )


def _is_second_copy(
    delivery: Delivery, delivery_result: DeliveryResult, result: Result | Stop
) -> bool:
    """Whether the attempt stalled until the provider forgot its key, after a retry was sent."""
    return (
        delivery.status is Status.SENT
        and transitions.is_keyed(delivery_result.attempt.destination)
        and isinstance(result, Result)
        and delivery.provider_id is not None
        and result.provider_id not in (None, delivery.provider_id)
    )


def _may_be_second_copy(
    delivery: Delivery, token: str, result: Result | Stop, now: Instant
) -> bool:
    """The same for an SMTP server, whose answer does not tell whether it knew the mail."""
    return (
        delivery.status is Status.SENT
        and isinstance(result, Result)
        and result.outcome in (Outcome.ACCEPTED, Outcome.UNKNOWN)
        and transitions.has_outlived_terms(delivery, token, now)
    )


def _not_repeated(delivery: Delivery, stop: Stop, policy: DeliveryPolicy, now: Instant) -> Steps:
    if transitions.pending_terms(delivery) is None:
        # A late answer has shown meanwhile that the first attempt never arrived.
        return [transitions.give_back(delivery, policy, now)]
    return transitions.cancel_repeat(delivery, policy, now, stop.name.lower())


def _stopped(
    delivery: Delivery, stop: Stop, policy: DeliveryPolicy, now: Instant, draw: float
) -> Step:
    match stop:
        case Stop.SUPERSEDED:
            return transitions.end(delivery, Status.SUPERSEDED, policy, Reason.CAN_SEND, {})
        case Stop.SUPPRESSED:
            return transitions.end(delivery, Status.REFUSED, policy, Reason.SUPPRESSED, {})
        case Stop.UNSUBSCRIBED:
            # The sender is not told, since nothing has gone wrong.
            refused = transitions.end(delivery, Status.REFUSED, policy, Reason.UNSUBSCRIBED, {})
            return refused._replace(report=refused.report and bool(delivery.unconfirmed))
        case Stop.DAMAGED:
            return transitions.end(delivery, Status.REJECTED, policy, Reason.DAMAGED, {})
        case Stop.CAN_SEND_FAILED:
            again_at = now + _wait_by_age(delivery, policy.retry_max, policy, now, draw)
            later = transitions.wait(delivery, again_at, Reason.CAN_SEND_FAILED)
            return Step(later, DEFERRED, {"reason": Reason.CAN_SEND_FAILED})
        case _:
            return transitions.give_back(delivery, policy, now)


def _wait_by_age(
    delivery: Delivery, longest: Span, policy: DeliveryPolicy, now: Instant, draw: float
) -> Span:
    """Where no attempt is spent, the wait grows with the mail's age instead."""
    age = min(max(now - delivery.first_due_at, policy.retry_min), longest)
    return retry_delay(1, age, age, draw)


def _answered(
    delivery: Delivery,
    delivery_result: DeliveryResult,
    result: Result,
    policy: DeliveryPolicy,
    now: Instant,
    draw: float,
) -> Steps:
    details = _details(delivery_result, result)
    if result.scope is Scope.OVERFLOW:
        return [transitions.give_back(delivery, policy, now)]
    is_accepted = result.outcome is Outcome.ACCEPTED
    if not is_accepted and (
        waiting := _at_no_cost(delivery, delivery_result, result, policy, now, draw)
    ):
        return [Step(waiting, DEFERRED, details)]
    tried = delivery.copy()
    tried.attempts += 1
    tried.last_attempt_at, tried.reply = now, result.reply
    tried.provider_id = result.provider_id or delivery.provider_id
    if is_accepted:
        if tried.unconfirmed:
            tried = replace(
                tried,
                unconfirmed=transitions.unconfirmed_beside(
                    tried, delivery_result.attempt.token, now
                ),
            )
        return [_accepted(tried, result, details)]
    if result.outcome is Outcome.UNKNOWN:
        again_at = _next_try(tried, result, policy, now, draw)
        if (terms := delivery_result.attempt.repeat_terms) is not None:
            tried = replace(tried, repeat_terms=terms)
        return transitions.lose_answer(tried, policy, now, again_at, Reason.NO_ANSWER, details)
    return [_failed(tried, result, policy, now, draw, details)]


def _at_no_cost(
    delivery: Delivery,
    delivery_result: DeliveryResult,
    result: Result,
    policy: DeliveryPolicy,
    now: Instant,
    draw: float,
) -> Delivery | None:
    """The delivery as it waits, if this failure spends none of its attempts."""
    tried = replace(delivery, reply=result.reply, last_attempt_at=now)
    if queue := _spare_queue(delivery_result, result):
        passed_on = transitions.wait(tried, delivery.due_at)
        # The review brings it back if the spare is paused before its turn comes.
        review_at = earliest(now + max(policy.retry_min, MINUTE), delivery.meta.send_before)
        return replace(passed_on, queue=queue, review_at=review_at)
    if result.outcome is not Outcome.DEFERRED or result.scope in (Scope.RECIPIENT, Scope.SENDER):
        return None
    if result.scope is Scope.RATE and delivery_result.retry is not Retry.AT_ONCE:
        if now >= transitions.give_up_at(delivery, policy):
            return None
        # It stands aside, so that a mail which is always throttled cannot keep the others waiting.
        longest = policy.retry_min if delivery.reply is None else min(policy.retry_max, MAX_PAUSE)
        return transitions.wait(tried, now + _wait_by_age(delivery, longest, policy, now, draw))
    match delivery_result.retry:
        case Retry.AT_ONCE:
            return transitions.wait(tried, delivery.due_at)
        case Retry.AFTER_PAUSE:
            return transitions.wait(tried, now)
        case Retry.LATER:
            wait = _wait_by_age(delivery, min(policy.retry_max, MAX_PAUSE), policy, now, draw)
            return transitions.wait(tried, now + wait, Reason.ROUTE_REFUSED)
    return None


def _spare_queue(delivery_result: DeliveryResult, result: Result) -> str | None:
    """Where the mail goes next, if another route of its list is to be tried at once."""
    spare, reply = delivery_result.spare, result.reply
    if reply is not None and is_unsupported(reply):
        return spare.queue_if_unsupported
    if reply is None or result.outcome is not Outcome.DEFERRED or result.no_fallback:
        return None
    if result.scope is Scope.CONNECTIONS:
        moves_on = delivery_result.retry is Retry.BACK_OFF
    elif result.scope is Scope.RECIPIENT:
        moves_on = reply.phase in _BEFORE_THE_DOT
    else:
        moves_on = result.scope in (Scope.SENDER, Scope.ROUTE)
    return spare.queue if moves_on and spare.is_open else None


def _accepted(delivery: Delivery, result: Result, details: Details) -> Step:
    reason = Reason.DROPPED if result.dropped else None
    if result.forwards:
        details, reason = {**details, "forwarded_to": result.forwards}, Reason.FORWARDED
    if result.copies:
        details = {**details, "copied_to": result.copies}
    if result.accounts:
        details = {**details, "accounts": result.accounts}
    step = transitions.sent(delivery, details, reason)
    notice = delivery.dsn and notify.on_acceptance(delivery, result)
    return Step(
        *step[:3], result.forwards, copies=result.copies, accounts=result.accounts, notice=notice
    )


def _failed(
    delivery: Delivery,
    result: Result,
    policy: DeliveryPolicy,
    now: Instant,
    draw: float,
    details: Details,
) -> Step:
    if result.outcome is Outcome.REJECTED and not policy.retry_rejected:
        rejected = transitions.end(delivery, Status.REJECTED, policy, None, details)
        return rejected._replace(suppress=_evidence_against(result.reply))
    if policy.max_attempts is not None and delivery.attempts >= policy.max_attempts:
        return transitions.end(delivery, Status.REJECTED, policy, Reason.MAX_ATTEMPTS, details)
    if now >= transitions.give_up_at(delivery, policy):
        return transitions.end(delivery, Status.REJECTED, policy, Reason.GIVE_UP, details)
    later = transitions.wait(delivery, _next_try(delivery, result, policy, now, draw))
    return Step(later, DEFERRED, details)


def _evidence_against(reply: Reply | None) -> SuppressionReason | None:
    # At any other step, the answer is about the sender or the mail.
    if reply and reply.phase is Phase.RCPT and mailbox_does_not_exist(reply.status, reply.text):
        return SuppressionReason.BAD_ADDRESS
    return None


def _next_try(
    delivery: Delivery, result: Result, policy: DeliveryPolicy, now: Instant, draw: float
) -> Instant:
    if result.retry_after is not None:
        delay = max(to_span(result.retry_after), min(SECOND, policy.retry_min))
    else:
        delay = retry_delay(delivery.attempts, policy.retry_min, policy.retry_max, draw)
    return min(now + delay, max(transitions.give_up_at(delivery, policy), now + 1))


def _late(
    delivery: Delivery,
    delivery_result: DeliveryResult,
    result: Result | Stop,
    policy: DeliveryPolicy,
    now: Instant,
    draw: float,
) -> Steps:
    """Applies the answer of an attempt whose lease ran out after its mark."""
    never_left = isinstance(result, Stop)
    if isinstance(result, Stop):
        result = Result(Outcome.DEFERRED)
    if result.outcome is Outcome.UNKNOWN:
        return []
    details = {**_details(delivery_result, result), "late": True}
    others = tuple(
        token for token in delivery.unconfirmed if token != delivery_result.attempt.token
    )
    cleared = replace(delivery, unconfirmed=others, same_route=delivery.same_route and bool(others))
    noted = {**details, "outcome": result.outcome.name.lower()}

    if result.outcome is Outcome.ACCEPTED:
        answered = replace(cleared, reply=result.reply, provider_id=result.provider_id)
        if delivery.status is Status.CANCELLED:
            # An operator abandoned it, and that is final. maybe_sent stays, for it did leave.
            return [Step(replace(answered, unconfirmed=delivery.unconfirmed), LATE_ANSWER, noted)]
        if delivery.status in (Status.SENT, Status.BOUNCED):
            # maybe_sent on sent mail warns of a second copy, which this may well be.
            kept = answered if delivery.reason == Reason.RESOLVED else delivery
            return [Step(kept, LATE_ANSWER, noted)]
        if delivery.mark and delivery.token is not None:
            # A resend is past its mark and cannot be stopped. An unmarked one loses its lease.
            answered = replace(answered, unconfirmed=(*others, delivery.token))
        left = transitions.unconfirmed_beside(answered, delivery_result.attempt.token, now)
        return [_accepted(replace(answered, unconfirmed=left), result, details)]

    is_as_rescued = transitions.is_in_doubt(delivery) and delivery.reason == Reason.LEASE_EXPIRED
    # Sensitive mail that was held until its time was up has been erased, and can only end.
    is_erased = delivery.meta.sensitive and delivery.review_at is None
    if never_left and is_as_rescued and not (others or is_erased):
        # The rescue counted an attempt that was never made.
        untried = replace(cleared, attempts=max(0, delivery.attempts - 1))
        return [Step(transitions.wait(untried, now), DEFERRED, details)]
    if delivery.status is not Status.UNKNOWN or others:
        return [Step(cleared, LATE_ANSWER, noted)]
    answered = replace(cleared, reply=result.reply)
    if delivery.reason == Reason.CANCELLED:
        return [transitions.end(answered, Status.CANCELLED, policy, Reason.CANCELLED, details)]
    if is_erased:
        # The clock may have been set back since, and no attempt must follow.
        now = max(now, transitions.time_up_at(delivery, policy))
    return [_failed(answered, result, policy, now, draw, details)]


def _details(delivery_result: DeliveryResult, result: Result) -> Details:
    details: Details = {"destination": delivery_result.attempt.destination}
    if result.reply is not None:
        details["reply"] = result.reply
    if result.provider_id is not None:
        details["provider_id"] = result.provider_id
    if result.tls is not None:
        details["tls"] = result.tls
    return details
