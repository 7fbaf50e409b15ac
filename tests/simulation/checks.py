"""The promise, judged from what peers really took and what senders and operators were told."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import timedelta
from enum import StrEnum
from typing import NamedTuple

from tests.simulation.peers import SENDER
from tests.simulation.scenarios import (
    BACKUP,
    DAY,
    FORWARD_TARGET,
    FORWARDED,
    GIVE_UP,
    INBOUND,
    NOWHERE,
    PROVIDER_PORTS,
)
from tests.simulation.senders import text_of

_ID = re.compile(rb"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
FAILED = ("rejected", "refused", "bounced")
_NEVER_LEFT = ("cancelled", "expired", "superseded", "rejected", "refused")


class Breach(StrEnum):
    LOST = "accepted mail has no record"
    STUCK = "mail does not come to rest"
    DOUBLED = "more copies than the record allows"
    UNWARNED = "doubt or a second copy, without maybe_sent"
    UNSETTLED = "maybe_sent, though only harmless repeats were made"
    NOT_SENT = "sent, but no server took it"
    LEFT = "recorded as unsent, but it left"
    RELAYED = "a stranger's mail was relayed"
    GROUNDLESS = "an ending without a cause"
    UNREPORTED = "a failure that its sender was not told of"
    UNTOLD = "mail has not arrived, and nobody has been told"
    UNDELIVERED = "mail that could arrive did not"
    SLOW = "mail came to rest too late"
    UNHEARD = "a provider's word is not on the record"
    ALTERED = "a copy that is not the mail"
    UNSOUND = "the store fails its own check"
    ERROR = "an unexpected exception"


class Record(NamedTuple):
    """One delivery, with the copies of it that peers took."""

    receipt: object
    recipient: object
    events: list
    copies: list

    def __str__(self):
        to = self.recipient
        return f"{self.receipt.id} to {to.address} ({to.status}, {len(self.copies)} taken)"


@dataclass
class Evidence:
    scenario: object
    promises: list
    answers_to_rcpt: list
    faults: set
    time_to_rest: float
    """The longest that mail stayed open after the last fault and the last person's act."""
    findings: list
    at_providers: set
    """The id and the address of each recipient whom a provider has accepted."""
    provider_events: list
    """The id, the address and the kind of each event that Postroom has answered with 200."""
    set_back: timedelta
    """How far the clock has been set back in all."""
    copies: list
    refused: set
    """Addresses for which some peer said 5xx."""
    unwanted: set
    """Ids for which can_send said no."""
    asked: Counter
    operators_receipts: list
    receipts: list
    events: list

    def __post_init__(self):
        self.by_id = {each.id: each for each in self.receipts}
        self.records = {
            (receipt.id, each.address): Record(receipt, each, [], [])
            for receipt in self.receipts
            for each in receipt.recipients
        }
        for event in self.events:
            self.records[event.email_id, event.recipient].events.append(event)
        self.strays = []
        for copy in self.copies:
            # A mail's first header with an id is our Received, or else our Message-ID.
            found = _ID.search(copy.data)
            record = self.records.get((found and found[0].decode(), copy.recipient))
            (record.copies if record else self.strays).append(copy)

    def number_of(self, receipt):
        """Which of the scenario's mails this is, or is a forward of. None for a report."""
        found = re.fullmatch(r"<?mail-(\d+)@client\.test>?", receipt.message_id or "")
        found = found or re.fullmatch(r"Mail (\d+)", receipt.subject or "")
        number = found[1] if found else receipt.tags.get("number")
        return number and int(number)

    def follow_ups(self, tag, receipt):
        return [each for each in self.receipts if each.tags.get(tag) == receipt.id]


def breaches(evidence):
    for check in (
        _kept,
        _recorded_once,
        _not_relayed,
        _as_operators_were_told,
        _warned_once,
        _heard,
    ):
        yield from check(evidence)
    for record in evidence.records.values():
        for check in (_copies, _repeats, _ending, _content):
            for breach in check(evidence, record):
                yield breach, str(record)


def _kept(evidence):
    recorded = {
        (evidence.number_of(each.receipt), each.recipient.address)
        for each in evidence.records.values()
    }
    for number, id, recipients in evidence.promises:
        known = id is None or (
            id in evidence.by_id and evidence.number_of(evidence.by_id[id]) == number
        )
        if not known or any((number, each) not in recorded for each in recipients):
            yield Breach.LOST, f"mail {number}, acknowledged as {id}"
    for copy in evidence.strays:
        yield Breach.DOUBLED, f"{copy.peer} took mail for {copy.recipient} that has no record"


def _recorded_once(evidence):
    """A sender's repeat makes no second record, unless the first has failed."""
    unfailed = defaultdict(list)
    for record in evidence.records.values():
        number, tags = evidence.number_of(record.receipt), record.receipt.tags
        if number is not None and not any(
            each.type in (*_NEVER_LEFT, "bounced") for each in record.events
        ):
            unfailed[number, tags.get("forward_of"), record.recipient.address].append(record)
    for records in unfailed.values():
        if len(records) > 1:
            yield Breach.DOUBLED, " and ".join(map(str, records))


def _not_relayed(evidence):
    """This rests on the copies alone."""
    for peer, recipient, data in evidence.copies:
        head = data.partition(b"\r\n\r\n")[0]
        found = re.search(rb"^Message-ID: <mail-(\d+)@", head, re.M)
        if found and (mail := evidence.scenario.mails[int(found[1])]).source == "stranger":
            its_own = recipient in INBOUND and peer == (
                "primary" if recipient == BACKUP else "lmtp"
            )
            if not (its_own or (recipient == FORWARD_TARGET and FORWARDED in mail.to)):
                yield Breach.RELAYED, f"mail {int(found[1])} reached {recipient} at {peer}"


def _as_operators_were_told(evidence):
    for receipt in evidence.operators_receipts:
        for told in receipt.recipients:
            record = evidence.records.get((receipt.id, told.address))
            if record is None:
                yield Breach.LOST, f"{receipt.id}, which an operator saw"
            elif told.status == "cancelled" and told.reason != "abandoned" and record.copies:
                yield Breach.LEFT, f"{record}, after an operator was told that it was cancelled"


def _heard(evidence):
    """A provider never repeats an event that has had its 200."""
    for id, address, kind in evidence.provider_events:
        record = evidence.records[id, address]
        status, reports = (
            record.recipient.status,
            [each.details.get("report") for each in record.events],
        )
        was_forced = evidence.asked[id, "force"]
        if kind == "bounced" and "bad_address" not in reports:
            yield Breach.UNHEARD, f"{record}, which has bounced"
        elif status not in ("sent", "bounced", "cancelled") and not was_forced:
            yield Breach.UNHEARD, f"{record}, of which the provider has said {kind}"


def _copies(evidence, record):
    copies, id = len(record.copies), record.receipt.id
    recorded = sum(each.details.get("action") == "resend" for each in record.events)
    # A record of a resend excuses nothing unless an operator or on_unknown called for it.
    called_for = evidence.asked[id, "resend"] + _own_resends(evidence, record.receipt)
    if copies > 1 + min(recorded, called_for):
        yield Breach.DOUBLED
    if copies > 1 and not record.recipient.maybe_sent:
        yield Breach.UNWARNED


def _repeats(evidence, record):
    """A repeat excuses no copy in `_copies`. Here, its acceptance must end the doubt."""
    to, window = record.recipient, evidence.scenario.offered_window or DAY
    unknowns = sum(each.type == "unknown" for each in record.events)
    repeats = sum(each.details.get("action") == "repeat" for each in record.events)
    if to.status == "sent" and to.maybe_sent and 0 < repeats == unknowns and window == DAY:
        yield Breach.UNSETTLED


def _own_resends(evidence, receipt):
    """How many `on_unknown` allows."""
    choice, usual = evidence.scenario.rules.on_unknown, "retry"
    if "number" in receipt.tags:
        choice, usual = (
            evidence.scenario.mails[evidence.number_of(receipt)].on_unknown or choice,
            "hold",
        )
    return {"hold": 0, "resend": 1, "retry": 5}[usual if choice == "auto" else choice]


def _ending(evidence, record):
    receipt, to, asked = record.receipt, record.recipient, evidence.asked
    # No schedule restores the store, and no other fault may be taken for that.
    if to.reason == "restored":
        yield Breach.GROUNDLESS
    if to.status in ("queued", "sending"):
        yield Breach.STUCK
    elif to.status == "sent":
        is_vouched_for = to.reason == "resolved" and asked[receipt.id, "sent"]
        is_forwarded = to.address == FORWARDED and evidence.follow_ups("forward_of", receipt)
        is_at_provider = (receipt.id, to.address) in evidence.at_providers
        if not (record.copies or is_vouched_for or is_forwarded or is_at_provider):
            yield Breach.NOT_SENT
    elif to.status == "unknown":
        if not (to.maybe_sent and any(each.type == "unknown" for each in record.events)):
            yield Breach.UNWARNED
        if not evidence.faults:
            yield Breach.GROUNDLESS
    else:
        if record.copies and to.reason != "abandoned":
            yield Breach.LEFT
        if not _has_cause(evidence, record):
            yield Breach.GROUNDLESS
        if to.status in FAILED and _is_untold(evidence, record):
            yield Breach.UNREPORTED


def _is_untold(evidence, record):
    receipt = record.receipt
    if is_dropped_from_stream(evidence, record):
        return False
    # A report by a provider has a sender. `liveness` checks that its failure is a finding.
    if not receipt.sender or receipt.tags.keys() & {"number", "postroom_digest", "report_on"}:
        return False
    return all(map(_is_delay_warning, evidence.follow_ups("report_on", receipt)))


def is_dropped_from_stream(evidence, record):
    """A NATS message for a suppressed address is a finding, and gets no report."""
    is_counted = any(each.kind == "dropped" for each in evidence.findings)
    return is_counted and record.events[0].type == "refused"


def _is_delay_warning(receipt):
    return "delayed" in receipt.subject


def _warned_once(evidence):
    warnings = Counter(
        each.tags["report_on"]
        for each in evidence.receipts
        if "report_on" in each.tags and _is_delay_warning(each)
    )
    for id, count in warnings.items():
        if count > 1:
            yield Breach.DOUBLED, f"{count} delay warnings for {id}"


def _has_cause(evidence, record):
    """Otherwise mail could be thrown away under any name, and pass for recorded."""
    receipt, to = record.receipt, record.recipient
    match to.status:
        case "cancelled":
            return evidence.asked[receipt.id, "abandon" if to.reason == "abandoned" else "cancel"]
        case "expired":
            return receipt.send_before and record.events[-1].at >= receipt.send_before
        case "superseded":
            return receipt.id in evidence.unwanted
        case "refused":
            return evidence.asked[to.address, "suppress"] or to.address in evidence.refused
        case "bounced":
            return (
                to.address in evidence.refused and (receipt.id, to.address) in evidence.at_providers
            )
    if to.reason == "max_attempts":
        return to.attempts >= (evidence.scenario.rules.max_attempts or float("inf"))
    if to.reason in ("give_up", "paused"):
        ended_at = max(each.at for each in record.events)
        return ended_at - receipt.created_at >= GIVE_UP - evidence.set_back
    if to.reply and to.reply.code == "unsupported":
        return not receipt.sender
    if to.address == NOWHERE and to.reply and to.reply.status == "5.1.2":
        return True
    return (SENDER if to.reply and to.reply.phase == "mail" else to.address) in evidence.refused


def _content(evidence, record):
    number = evidence.number_of(record.receipt)
    sent = {copy.data for copy in record.copies}
    text = "" if number is None else text_of(number, evidence.scenario.mails[number])
    # A provider writes the mail anew.
    forms = {copy.peer if copy.peer in PROVIDER_PORTS else None for copy in record.copies}
    if len(sent) > len(forms) or not all((each + b"\r\n").endswith(text.encode()) for each in sent):
        yield Breach.ALTERED
