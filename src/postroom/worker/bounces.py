"""Writes Postroom's own mail: reports of failure, delay and success, and digests.

Such mail goes only to a rule's target, to the original sender or to `notify`. No policy or quota
applies to it, and it commits together with the change that caused it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from postroom.config.local import POSTMASTER
from postroom.config.settings import Settings, hostname
from postroom.mime.compose import compose
from postroom.mime.dsn import RecipientStatus, write_report
from postroom.mime.fields import read_email
from postroom.mime.header_block import CRLF
from postroom.mime.raw import piped_by
from postroom.model.address import Address
from postroom.model.address_grammar import domain_of, fold
from postroom.model.attempt import DeliveryPolicy, FollowUpCause
from postroom.model.delivery import DELAY_WARNING, Delivery, Reason, Status
from postroom.model.dsn import Action, DsnRequest, Notify
from postroom.model.errors import InvalidInput
from postroom.model.message import (
    Message,
    Provenance,
    Source,
    new_id,
)
from postroom.model.piped import PipedMail
from postroom.model.receipt import Finding
from postroom.model.results import Phase
from postroom.model.text import printable
from postroom.model.values import Instant, earliest, to_datetime
from postroom.policy.notify import handed_over
from postroom.policy.routing import RouteKind, Routing
from postroom.policy.transitions import give_up_at
from postroom.worker.forwards import (
    copies,
    forwards,
    leads_to_author,
    with_author_as_sender,
)
from postroom.worker.host_mail import for_the_host
from postroom.worker.own_mail import caused_by, own_mail

_MAX_DIGEST_BYTES = 4 * 1024 * 1024

# RFC 3463: x.4.7 is "delivery time expired", x.4.4 "unable to route", x.3.0 "other mail system".
_EXPLANATIONS: dict[str | None, tuple[str, str]] = {
    Reason.GIVE_UP: ("4.4.7", "It could not be delivered in the time that we keep trying."),
    Reason.MAX_ATTEMPTS: ("4.4.7", "It could not be delivered in the attempts that we make."),
    Reason.PAUSED: (
        "4.4.7",
        "Its destination was not taking mail in the time that we keep trying.",
    ),
    Reason.NO_ROUTE: ("5.4.4", "This server has no route to that address."),
    Reason.SUPPRESSED: ("5.7.1", "The address is on this server's suppression list."),
    Reason.DAMAGED: ("5.3.0", "Our stored copy of it was damaged."),
}
_NOTICES = {
    Action.DELIVERED: "It was delivered.",
    Action.RELAYED: "It was handed to a system that does not report deliveries.",
    Action.EXPANDED: "It was delivered to an alias, and has gone on to that alias's addresses.",
    Action.DELAYED: "A later server has not been able to deliver it yet, and is still trying.",
}


def follow_up(
    settings: Settings,
    routing: Routing,
    policy: DeliveryPolicy,
    cause: FollowUpCause,
) -> list[Message]:
    """The mail that these changes to one message's deliveries call for."""
    if cause.body is not None:
        cause = replace(
            cause, steps=handed_over(cause.steps, partial(leads_to_author, settings, cause))
        )
    messages = [*forwards(settings, cause, routing.aliases.owner), *copies(cause)]
    cause = with_author_as_sender(settings, cause)
    failures = [_failure(step.delivery) for step in cause.steps if step.report]
    delays = [_delay(step.delivery, policy) for step in cause.steps if step.event == DELAY_WARNING]
    notices = [_notice(step.delivery, step.notice) for step in cause.steps if step.notice]
    delays += (each for each in notices if not each.action.is_success)
    successes = [each for each in notices if each.action.is_success]
    internal = {
        step.delivery.address for step in cause.steps if _is_postmasters(step.delivery, settings)
    }
    reports = [
        (
            [each for each in statuses if (each.recipient in internal) is to_postmaster],
            to_postmaster,
        )
        for statuses in (failures, delays)
        for to_postmaster in (False, True)
    ]
    for each, to_postmaster in (*reports, (successes, False)):
        if not each:
            continue
        report = _report(settings, routing, cause, each, to_postmaster)
        source = cause.steps[0].delivery.meta.provenance.source
        if source is Source.SENDMAIL or (source is Source.FORWARD and piped_by(cause.trace)):
            report = for_the_host(report, settings, routing, cause.body)
        messages.append(report)
    return messages


def _is_postmasters(delivery: Delivery, settings: Settings) -> bool:
    """Whether its trouble is for our postmaster to mend, and a report could be backscatter.

    That is so for one mailbox of a group, and for a user whom the LMTP server does not know,
    unless the sender is one of ours or is known to be real.
    """
    provenance, reply, domains = delivery.meta.provenance, delivery.reply, settings.local.domains
    is_real = provenance.authenticated or provenance.spf == "pass"
    if is_real or domain_of(delivery.meta.sender) in domains:
        return False
    status = reply.status if reply and reply.phase is Phase.RCPT else None
    is_unknown_user = (status or "").startswith("5.1.") and domain_of(delivery.address) in domains
    return is_unknown_user or provenance.source is Source.COPY


def digest_recipients(settings: Settings, routing: Routing) -> list[str]:
    if settings.notify is None and settings.local.domains:
        return [_postmaster(settings)]
    if settings.notify is None:
        return [settings.rewrite.local_to] if settings.rewrite.local_to else []
    return [_reachable(each, settings, routing) for each in settings.notify]


def digest(
    settings: Settings, routing: Routing, findings: Sequence[Finding], now: Instant
) -> Message:
    """The mail that tells the operator what needs a person."""
    id, host, to = new_id(now), hostname(settings), digest_recipients(settings, routing)
    # Providers take no null sender, and relays mostly take only senders that they know.
    sender = settings.notify_from or (_postmaster(settings) if settings.local.domains else to[0])
    paragraphs = [
        f"This is Postroom at {host}. The following needs a person.",
        *(f"* {printable(each, 2000)}" for each in findings),
        "`postroom queue stats` shows how things stand now. Another digest comes only when there is"
        " something new, and at most once an hour. The setting `notify` says who gets it.",
    ]
    more = f", and {len(findings) - 1} more" if findings[1:] else ""
    email = read_email(
        sender=Address(sender, "Postroom"),
        to=list(map(Address, to)),
        subject=f"Postroom at {host}: {printable(findings[0].summary, 120)}{more}",
        text="\n\n".join(paragraphs) + "\n",
        # RFC 3834 §5: this keeps other programs from answering it.
        headers={"Auto-Submitted": "auto-generated"},
        max_size=_MAX_DIGEST_BYTES,
        max_recipients=len(to),
    )
    content = compose(email, now=to_datetime(now), unique=id, is_keyed=False)
    mail = own_mail(id, content, Provenance(Source.REPORT, internal=True), {}, now)
    return for_the_host(mail, settings, routing)


def refusal_report(
    settings: Settings,
    routing: Routing,
    mail: PipedMail,
    refusals: Mapping[str, tuple[str, str]],
    now: Instant,
) -> Message:
    """The bounce for mail from the drop folder that was refused, and so never recorded.

    `refusals` has a status and a cause for each recipient.
    """
    id, postmaster = new_id(now), _postmaster(settings)
    try:
        asked = mail.dsn_requests()
    except InvalidInput:
        # That may be why the mail was refused.
        asked = {}
    request, *_ = requests = [asked.get(fold(each), DsnRequest()) for each in refusals]
    # The mail has no receipt, so if its sender wants no report, the postmaster gets it.
    is_wanted = bool(mail.sender) and any(each.wants(Notify.FAILURE) for each in requests)
    to = _reachable(mail.sender, settings, routing) if is_wanted else postmaster
    author, as_text = _form_of_report(to, is_wanted, settings, routing)
    content = write_report(
        original=mail.data.partition(CRLF)[2],
        sender=to,
        recipients=[
            RecipientStatus(address, f"It was refused: {printable(cause)}.", None, status, None)
            for address, (status, cause) in refusals.items()
        ],
        hostname=hostname(settings),
        postmaster=author,
        arrived=to_datetime(now),
        now=to_datetime(now),
        unique=id,
        whole=is_wanted and request.ret != "HDRS",
        envelope_id=request.envelope_id,
        as_text=as_text,
    )
    provenance = Provenance(Source.REPORT, authenticated=False, internal=True)
    return for_the_host(own_mail(id, content, provenance, {}, now), settings, routing)


def _postmaster(settings: Settings) -> str:
    return f"{POSTMASTER}@{next(iter(settings.local.domains), hostname(settings))}"


def _reachable(address: str, settings: Settings, routing: Routing) -> str:
    """The address, or the postmaster if it is a local name with no mailbox, such as www-data."""
    is_unlisted = (
        routing.decide(address, "", Provenance(Source.REPORT)).kind is RouteKind.NO_SUCH_NAME
    )
    return _postmaster(settings) if is_unlisted else address


def _form_of_report(
    to: str, is_own_sender: bool, settings: Settings, routing: Routing
) -> tuple[str, bool]:
    """The From address of a report, and whether it must be an ordinary mail to arrive.

    A provider takes only senders that it has verified, which the postmaster seldom is. Some take
    neither a null sender nor a report's parts. A stranger's address is never used as our From.
    """
    chain = routing.destinations_for(to, "")
    if not (is_own_sender and chain and all(each.is_provider for each in chain)):
        return _postmaster(settings), False
    return settings.notify_from or to, all(each.rewrites_mail for each in chain)


def _report(
    settings: Settings,
    routing: Routing,
    cause: FollowUpCause,
    recipients: list[RecipientStatus],
    to_postmaster: bool,
) -> Message:
    meta, id, host = cause.steps[0].delivery.meta, new_id(cause.now), hostname(settings)
    # RFC 7208 §8.4: the sender's domain has said that this was not its mail.
    to_postmaster = to_postmaster or meta.provenance.spf == "fail"
    # The body goes back only to a person who logged in. A stranger may forge the sender to have us
    # deliver spam, and an application's mailbox must not get the links and codes of its users.
    is_authors_own = meta.provenance.authenticated and meta.provenance.source.is_for_people
    requests = {step.delivery.address: step.delivery.dsn or DsnRequest() for step in cause.steps}
    request = requests[recipients[0].recipient]
    to = _postmaster(settings) if to_postmaster else _reachable(meta.sender, settings, routing)
    author, as_text = _form_of_report(to, meta.provenance.authenticated, settings, routing)
    content = write_report(
        original=None if cause.body is None or meta.sensitive else cause.trace + cause.body,
        sender=to,
        recipients=[
            replace(each, original_recipient=requests[each.recipient].original_recipient)
            for each in recipients
        ],
        hostname=host,
        postmaster=author,
        arrived=to_datetime(meta.created_at),
        now=to_datetime(cause.now),
        unique=id,
        # RFC 3461 §4.3: only a report of failure returns the body.
        whole=is_authors_own and recipients[0].action is Action.FAILED and request.ret != "HDRS",
        envelope_id=request.envelope_id,
        as_text=as_text,
    )
    return caused_by(id, Source.REPORT, content, meta, cause.now)


def _failure(delivery: Delivery) -> RecipientStatus:
    reply, at = delivery.reply, to_datetime(delivery.last_attempt_at)
    if delivery.status is Status.UNKNOWN:
        explanation = "It was handed over, but no answer came."
        return RecipientStatus(delivery.address, explanation, reply, "4.4.2", at, in_doubt=True)
    refused = ((reply and reply.status) or "5.0.0", "It was refused.")
    status, explanation = _EXPLANATIONS.get(delivery.reason, refused)
    # An error on this machine names its paths and functions, which the sender should not see.
    if reply and reply.code is None and (reply.permanent or reply.phase is not Phase.TRANSPORT):
        explanation += f" The cause: {reply.text}."
    return RecipientStatus(delivery.address, explanation, reply, status, at)


def _delay(delivery: Delivery, policy: DeliveryPolicy) -> RecipientStatus:
    reply, meta = delivery.reply, delivery.meta
    explanation = "It has not been delivered yet."
    if delivery.unconfirmed:
        explanation = "It was handed over, but no answer came, so it may not have arrived."
    until = to_datetime(earliest(give_up_at(delivery, policy), meta.send_before))
    # RFC 3463 §2: a delay has a status of class 4, whatever the server said.
    status = "4" + (reply.status if reply and reply.status else "4.4.7")[1:]
    at = to_datetime(delivery.last_attempt_at)
    return RecipientStatus(
        delivery.address, explanation, reply, status, at, retry_until=until, action=Action.DELAYED
    )


def _notice(delivery: Delivery, action: Action) -> RecipientStatus:
    reply, explanation, at = delivery.reply, _NOTICES[action], to_datetime(delivery.last_attempt_at)
    status = (reply and reply.status) or ""
    if action is Action.DELAYED:
        status = "4" + status[1:]
    if reply and reply.phase is Phase.REPORT:
        explanation += f" Its report says: {reply.text}"
    # A mailbox server's answer names the mailbox behind an alias, so it is left out.
    quoted = reply if action is Action.RELAYED else None
    return RecipientStatus(delivery.address, explanation, quoted, status, at, action=action)
