"""What an SMTP reply means: the outcome for the mail, and the scope of a failure.

Codes say little about the scope. Microsoft 365 answers "554 5.2.2 mailbox full" of the sender's own
mailbox, and Postfix refuses senders and clients at RCPT. So the words decide, at any phase.
"""

import re
from enum import Enum, auto

from postroom.model.results import Outcome, Phase, Scope
from postroom.model.route import Endpoint, Scheme
from postroom.model.values import read_only


class NextHop(Enum):
    """The kind of server that replied, which limits what its replies can be about."""

    RELAY = auto()
    """It carries our own mail under our account, and so it judges the account and the senders."""
    INTERNAL = auto()
    """An LMTP server or a backup domain's primary. It gets strangers' mail too."""
    MX = auto()
    """The recipient's own server, where we have no account."""

    @classmethod
    def of(cls, endpoint: Endpoint) -> "NextHop":
        if endpoint.is_relay:
            return cls.RELAY
        return cls.MX if endpoint.scheme is Scheme.MX else cls.INTERNAL


@read_only
class Classification:
    outcome: Outcome
    scope: Scope
    may_be_about_mail: bool = False
    """See `Result.may_be_about_mail`."""


_ACCOUNT_REFUSED = Classification(Outcome.DEFERRED, Scope.ROUTE)

_BEFORE_A_SESSION = frozenset({Phase.CONNECT, Phase.GREETING, Phase.EHLO, Phase.TLS})


def _any_of(*phrases: str) -> re.Pattern[str]:
    """Each phrase is a pattern for the words that `_words` gives, and starts at a word."""
    return re.compile(rf"\b(?:{'|'.join(phrases)})")


_IS = r"(?:(?:is|are|was|has|have|been|now|currently|temporarily|permanently) )*"
_STOPPED = (
    r"(?:paused|suspended|disabled|deactivated|blocked|locked|frozen|banned|restricted|closed"
    r"|terminated|expired|inactive|not active|on hold|under review)"
)

_CONNECTION_LIMIT = _any_of(
    # Postfix, Exim and Amazon SES. A count for each minute or hour is a rate, not this limit.
    r"too many (?:(?:concurrent|simultaneous|parallel|open|active|smtp) )*(?:connection|session)s"
    r"(?! (?:per (?:sec|min|hour|day)|in ))",
    # Microsoft 365 and Exchange
    r"sender thread limit exceeded",
    r"(?:concurrent|simultaneous) (?:\w+ )?(?:connection|session)s? (?:limit|(?:has )?exceed)",
    r"max(?:imum|\.)? (?:number of )?(?:(?:concurrent|simultaneous|server|smtp) )*connections",
    r"(?:connections?(?: count)?|concurrency) limit (?:exceeded|reached)",
)

_SENDING_LIMIT = _any_of(
    # Google
    r"daily (?:user )?sending (?:limit|quota) exceeded",
    r"smtp relay (?:sending )?limit exceeded",
    # Microsoft 365
    r"submissionquotaexceeded",
    r"storedrv\.submission\.exception: ?quotaexceeded",
    r"sender throttled",
    r"submission rate for this client has exceeded",
    r"reached your daily limit",
    r"tenant (?:has )?exceeded its daily limit",
    r"exceeded its 24-hour sending limit",
    # Amazon SES
    r"throttling failure",
)

_ACCOUNT = _any_of(
    # Microsoft 365
    r"bad outbound sender|tenantattribution|tenant has exceeded threshold",
    r"submission quota exceeded|access denied, (?:spam abuse detected|banned send|bad helo)",
    r"traffic not accepted from this ip|blocked from sending from unregistered domains",
    r"basic authentication is (?:not supported|disabled)|smtpclientauthentication is disabled",
    r"actual verdict is (?:suspend|refusequota)",
    # Google
    r"invalid credentials for relay|registered in your (?:google |g suite )?(?:workspace )?account",
    r"username and password not accepted|application-specific password required",
    # Amazon SES
    rf"sending {_IS}(?:paused|suspended|disabled)(?! (?:for|to) (?:@|(?:this |the )?recipient))",
    r"not authorized to perform \W?ses:|account not subscribed",
    # SendGrid
    r"credits exceeded|unauthenticated senders not allowed|exceeded your messaging limits",
    r"authorization grant is invalid|blocked from sending due to repeated bad requests",
    r"not authorized to access sendgrid",
    # Mailgun
    rf"account {_IS}on probation|activate your \w+ account|free accounts are for test purposes",
    r"not allowed to send: [\w ]{0,30}limit(?: \(\d+\))? exceeded",
    # Postfix
    r"client host rejected|helo command rejected|client host \S+ blocked using",
    # Exim
    r"rejected because \S+ is in a black list",
    # Any relay
    rf"(?:your|sending|sender's|smtp|relay) (?:\w+ )?(?:account|subscription|ip(?: address)?)"
    rf" (?:[@\[\d]\S* )?{_IS}{_STOPPED}",
    rf"tenant {_IS}{_STOPPED}",
    rf"(?:sending|outgoing|outbound) (?:rate |e?mail )?(?:quota|limit) {_IS}(?:exceeded|reached)",
    r"(?:exceeded|reached|over) (?:your|its|the) (?:\w+ )?sending (?:quota|limit)",
    r"(?:insufficient|not enough|out of|no more) (?:\w+ )?credits",
    r"(?:invalid|bad|incorrect) (?:login|credentials|api key|username|authentication data)",
    r"credentials (?:are )?invalid",
    r"your ip (?:\S+ ){0,3}not (?:allowed|permitted|authori[sz]ed) to (?:relay|send)",
)
# Microsoft 365 gives these to nothing else. RFC 4954 §6: 5.7.8 is for bad credentials.
_ACCOUNT_STATUS = re.compile(r"5\.1\.90|5\.7\.(?:8|64|139|23[236]|50[123]|705|708|750)")

_SENDER = _any_of(
    # Microsoft 365
    r"sendasdenied|(?:permissions?|allowed|authori[sz]ed|permitted) to send (?:as|on behalf of)\b",
    # Amazon SES
    r"email address is not verified|mail from domain (?:is )?not verified",
    # SendGrid
    r"verified sender identity",
    r"not (?:authori[sz]ed|allowed|permitted) to send (?:e?mails? |messages )?from",
    # Mailgun
    r"domain \S+ is not allowed to send|sandbox subdomains are for test purposes",
    # Postfix
    r"sender address rejected|not owned by user",
    # Exim
    r"sender verify failed|could not complete sender verify",
    # Any relay
    rf"(?:sender|sending|from)(?: address| domain| identity)?(?: @)? {_IS}"
    r"(?:not (?:verified|allowed|permitted|authori[sz]ed)|unverified|rejected|refused|denied)",
    r"(?:unverified|unauthori[sz]ed) (?:sender|sending domain|from address)",
)
# RFC 3463 §3.2: x.1.7 and x.1.8 are about the sender's address. The others are Microsoft's.
_SENDER_STATUS = re.compile(r"[45]\.1\.[78]|5\.7\.60|5\.2\.252")

# A relay says these of every mail when it does not know us, and also of a single address.
_RELAYING_DENIED = _any_of(
    rf"relay(?:ing)?(?: access)? {_IS}(?:denied|prohibited|not (?:permitted|allowed))",
    r"(?:unable|not (?:permitted|allowed|authori[sz]ed)) to relay|(?:do not|don't) relay",
    r"list of allowed rcpthosts|sent to the wrong office 365 region|outboundspamexception",
    rf"(?:authentication|auth|login) {_IS}(?:required|failed|unsuccessful)",
    r"(?:must|please) (?:be )?authenticate|client (?:was |is )?not authenticated",
)
# Postfix says this for the `reject` that follows `permit_sasl_authenticated`.
_POSTFIX_REJECT = re.compile(r"recipient address rejected: access denied$")
_SOME_ACCOUNT = _any_of(rf"account (?:@ )?{_IS}{_STOPPED}", rf"{_STOPPED} account")

# If a reply has one of these, the phrases above do not count in it.
_NOT_ABOUT_US = _any_of(
    r"gr[ae]y-?list",
    # Postfix quotes what the recipient's own server said to its probe.
    r"recipient address rejected: (?:unverified|undeliverable) address",
    # Exchange's restrictions on who may write to a mailbox or a group.
    r"resolver\.rst\.",
    r"by (?:the |this )?recipient|(?:for|to) this (?:recipient|group|list|mailbox)",
)
_DOMAIN_CHECK = _any_of(r"(?:spf|dkim|dmarc|arc)\b")
_RECIPIENT = _any_of(
    r"recipient|mailbox|addressee|destination|(?:tried|trying) to (?:reach|contact)"
)

_THROTTLING = _any_of(
    # Google
    r"unusual rate of|try again later, closing connection",
    # Yahoo and AOL
    r"tss?0\d\b|unexpected volume",
    # Postfix
    r"too much mail from|too many recipients from",
    # Any server
    r"rate[ -]?limit|throttl|slow down|too (?:fast|quickly)",
    r"(?:sending|message|mail|connection) rate (?:\w+ ){0,3}(?:exceeded|too high)",
    r"too many (?:messages|e?mails|connections) (?:from|per|in)\b",
    r"exceeded the maximum number of (?:messages|connections) per",
)
# Google's 4.7.28, and the ranges in which Microsoft limits a sending address.
_THROTTLING_STATUS = re.compile(r"4\.7\.(?:28|[56]\d\d|8[5-9]\d)")
# RFC 3463 §3.2 and §3.3: an address or a mailbox. RFC 7372 and Google: a mail that fails SPF, DKIM
# or the like, which Google calls "rate limited" too.
_ONE_MAILS_STATUS = re.compile(r"4\.(?:[12]\.\d+|7\.(?:2[0-79]|3\d|40))")
_ONE_MAILS_LIMIT = _any_of(
    r"recipient\b|mailbox|(?:the|this) user\b|receiving (?:e?mail|messages)|same message-id",
    r"(?:per|this|one|single|a) (?:smtp )?(?:session|connection)\b",
)

_SESSION_LIMIT = re.compile(r"\b(messages|e?mails|transactions)\b.{0,40}\b(session|connection)\b")

_ADDRESS = re.compile(r"<[^<>]{0,320}>|[\w.+=-]{1,64}@[\w.-]+")
_MAX_TEXT_LENGTH = 2000


def classify(
    phase: Phase,
    code: int | None,
    status: str | None = None,
    text: str = "",
    *,
    after_acceptance: bool = False,
    hop: NextHop = NextHop.RELAY,
) -> Classification:
    """Classifies the reply that ended a recipient's part in an attempt.

    `code` is None for a lost connection, a time-out or garbage. `after_acceptance` says that
    this transaction had already accepted another recipient.
    """
    if code is None or code < 400:
        return _without_refusal(phase, code)
    status, words = status or "", _words(text)
    if _NOT_ABOUT_US.search(words):
        words = ""
    if _is_connection_limit(code, status, words):
        return Classification(Outcome.DEFERRED, Scope.CONNECTIONS)
    if hop is NextHop.RELAY and _is_about_account(code, status, words):
        return _ACCOUNT_REFUSED
    is_throttling = hop is not NextHop.INTERNAL and _is_throttling(code, status, words)
    if phase in _BEFORE_A_SESSION:
        # The server has heard nothing of this mail yet, so not even a 5xx can be about it.
        return Classification(Outcome.DEFERRED, Scope.RATE if is_throttling else Scope.DESTINATION)
    if hop is not NextHop.MX and _SENDING_LIMIT.search(words):
        return _ACCOUNT_REFUSED
    if phase is Phase.AUTH:
        return (
            Classification(Outcome.DEFERRED, Scope.TRANSACTION) if code == 421 else _ACCOUNT_REFUSED
        )
    if hop is NextHop.RELAY:
        if _SENDER.search(words) or _SENDER_STATUS.fullmatch(status):
            return Classification(Outcome.DEFERRED, Scope.SENDER)
        if phase is Phase.MAIL and _SOME_ACCOUNT.search(words) and not _RECIPIENT.search(words):
            # No recipient has been named yet, so the account is ours.
            return _ACCOUNT_REFUSED
    # A relay that has just taken another recipient is not refusing our account.
    takes_others = phase is Phase.RCPT and after_acceptance
    if not takes_others and _may_be_about_account(phase, code, status, words, hop):
        # At MAIL, the relay has heard of neither a recipient nor the mail.
        may_be_about_mail = code >= 500 and phase is not Phase.MAIL
        return Classification(Outcome.DEFERRED, Scope.ROUTE, may_be_about_mail)
    if is_throttling:
        return Classification(Outcome.DEFERRED, Scope.RATE)
    if code == 421:
        return Classification(Outcome.DEFERRED, Scope.TRANSACTION)
    if takes_others and _is_too_many_recipients(code, status):
        return Classification(Outcome.DEFERRED, Scope.OVERFLOW)
    return Classification(Outcome.DEFERRED if code < 500 else Outcome.REJECTED, Scope.RECIPIENT)


def may_be_stale(phase: Phase, code: int | None, text: str = "") -> bool:
    """Whether a failure on a reused connection may be due only to the connection's age."""
    if phase is Phase.MAIL and (code is None or code < 500 or code == 530):
        # The server's idle time-out may have crossed our MAIL, or the login may have expired.
        return True
    return code == 421 or (code is not None and bool(_SESSION_LIMIT.search(_words(text))))


def _without_refusal(phase: Phase, code: int | None) -> Classification:
    if phase is Phase.END_OF_DATA:
        if code is not None and code < 300:
            return Classification(Outcome.ACCEPTED, Scope.RECIPIENT)
        # RFC 1047: the server may already have taken the message.
        return Classification(Outcome.UNKNOWN, Scope.TRANSACTION)
    scope = Scope.DESTINATION if phase in _BEFORE_A_SESSION else Scope.TRANSACTION
    return Classification(Outcome.DEFERRED, scope)


def _is_connection_limit(code: int, status: str, words: str) -> bool:
    if (code, status) == (432, "4.3.2"):
        # Microsoft has the same codes for one mailbox that gets too much at once.
        return "recipient thread" not in words and "storedrv.deliver" not in words
    return bool(_CONNECTION_LIMIT.search(words))


def _is_throttling(code: int, status: str, words: str) -> bool:
    if code >= 500 or _ONE_MAILS_STATUS.fullmatch(status):
        return False
    # Postfix puts this before whatever a policy server says at RCPT.
    if _ONE_MAILS_LIMIT.search(words.replace("recipient address rejected", "")):
        return False
    return bool(words and (_THROTTLING_STATUS.fullmatch(status) or _THROTTLING.search(words)))


def _is_about_account(code: int, status: str, words: str) -> bool:
    # RFC 4954 §6: 534 and 535 refuse a login, though some relays say so only later.
    return code in (534, 535) or bool(_ACCOUNT_STATUS.fullmatch(status) or _ACCOUNT.search(words))


def _may_be_about_account(phase: Phase, code: int, status: str, words: str, hop: NextHop) -> bool:
    if code == 530:
        return hop is not NextHop.MX
    if hop is not NextHop.RELAY or _DOMAIN_CHECK.search(words):
        return False
    if _RELAYING_DENIED.search(words) or (status == "5.7.1" and _POSTFIX_REJECT.search(words)):
        return True
    if not _SOME_ACCOUNT.search(words) or _RECIPIENT.search(words):
        return False
    # RFC 3463: x.1 and x.2 are about an address or its mailbox, and x.7 is about permission.
    subject = status[2:4]
    return subject == "7." if phase is Phase.RCPT else subject not in ("1.", "2.")


def _is_too_many_recipients(code: int, status: str) -> bool:
    # RFC 5321 §4.5.3.1.10: the code is 452, but RFC 821 said 552.
    return code in (452, 552) and (not status or status.endswith(".5.3"))


def _words(text: str) -> str:
    """The text in lower case, on one line. An address may hold any word, so each becomes an @."""
    return " ".join(_ADDRESS.sub("@", text[:_MAX_TEXT_LENGTH]).lower().split())
