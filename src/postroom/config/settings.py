"""Declares every setting, with its type, parser, default and documentation.

To add a setting, add a field to its section, and `make docs` puts it in the reference. A small
parser that only one section needs stands just above that section.
"""

import re
from collections.abc import Callable, Mapping
from datetime import date, timedelta
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import quote, urlsplit

from pydantic import Field, SecretBytes, SecretStr, ValidationInfo, field_validator, model_validator

from postroom.config import basic, values
from postroom.config.aliases import AliasFile, parse_aliases_setting
from postroom.config.basic import quoted
from postroom.config.domains import DomainSettings, parse_route_key, parse_sender_route_key
from postroom.config.host import full_name
from postroom.config.listeners import SMTP_LISTENERS, format_host_port, leads_to, parse_listeners
from postroom.config.local import (
    Mailboxes,
    parse_backup_recipients,
    parse_extension_marks,
    parse_local_name,
    parse_local_names,
    parse_mailbox,
    parse_rule,
)
from postroom.config.milters import MilterAddress, parse_milters
from postroom.config.nats import NatsUrl, parse_nats_name, parse_nats_subject, parse_nats_url
from postroom.config.networks import Network, parse_networks
from postroom.config.provider_events import ProviderEventsSettings, parse_section_name
from postroom.config.routes import (
    InboxUrl,
    parse_inbox_url,
    parse_lmtp,
    parse_oauth_name,
    parse_primary,
    parse_required_route,
    parse_route,
)
from postroom.config.values import ParsedBy, Section, optional, setting
from postroom.config.webhooks import (
    MIN_SECRET_BYTES,
    WebhookUrl,
    parse_event_types,
    parse_webhook_secret,
    parse_webhook_url,
)
from postroom.model.address_grammar import DNS_NAME
from postroom.model.message import OnUnknown
from postroom.model.route import Endpoint, Rule
from postroom.model.values import Rate

Count = Annotated[int, ParsedBy(basic.parse_count)]
Duration = Annotated[timedelta, ParsedBy(values.parse_duration)]
DurationOrZero = Annotated[timedelta, ParsedBy(values.parse_duration_or_zero)]
Switch = Annotated[bool, ParsedBy(values.parse_switch)]
Domain = Annotated[str | None, ParsedBy(optional(basic.parse_domain))]
# Loading never opens such a file: sendmail reads the same settings, as a user who may not see it.
File = Annotated[Path | None, ParsedBy(optional(values.parse_path), with_folder=True)]
Hook = Annotated[
    Callable[..., Any] | None, ParsedBy(optional(values.parse_function), with_folder=True)
]
Lifetime = Annotated[timedelta | None, ParsedBy(values.parse_duration_or_forever)]
Ceiling = Annotated[Rate | None, ParsedBy(optional(values.parse_rate))]
Addresses = Annotated[frozenset[str], ParsedBy(values.parse_addresses_and_domains)]
Recipients = Annotated[tuple[str, ...] | None, ParsedBy(optional(values.parse_recipients))]
Text = Annotated[str | None, ParsedBy(optional(basic.parse_text))]
Secret = Annotated[SecretStr | None, ParsedBy(optional(values.parse_secret))]
Route = Annotated[tuple[Endpoint, ...], ParsedBy(parse_route, with_folder=True)]
RequiredRoute = Annotated[tuple[Endpoint, ...], ParsedBy(parse_required_route, with_folder=True)]
Listeners = Annotated[tuple[tuple[str, int], ...], ParsedBy(parse_listeners)]
Aliases = Annotated[AliasFile | None, ParsedBy(parse_aliases_setting, with_folder=True)]
Email = Annotated[str | None, ParsedBy(optional(values.parse_email))]
LocalNames = Annotated[tuple[str, ...], ParsedBy(parse_local_names)]


class DeliverySettings(Section):
    concurrency: Count = setting(100, "The most delivery attempts that one worker runs at once.")
    per_destination: Count = setting(
        20, "The most attempts that one worker runs at once to one destination."
    )
    retry_min: Duration = setting(
        "1m",
        "The wait after the first temporary failure. It doubles each time, and is cut at random "
        "by up to half.",
    )
    retry_max: Duration = setting("1h", "The longest wait between two attempts.")
    give_up: Duration = setting(
        "5d", "How long a mail is tried before it is rejected, from when it was first due."
    )
    max_attempts: Annotated[int | None, ParsedBy(optional(basic.parse_count))] = setting(
        None,
        "Reject a recipient after this many temporary failures. Unset: only `give_up` ends the "
        "attempts.",
    )
    lease: Duration = setting(
        "30s", "How long a worker may be silent before another takes over its mail."
    )
    on_unknown: Annotated[OnUnknown, ParsedBy(values.one_of(*OnUnknown))] = setting(
        "auto",
        "What to do when a mail [may have left](guarantees.md#unknown-mail): `hold` it for an "
        "operator, `resend` it once, or `retry` it up to five times. `auto` holds mail from the "
        "library, the command line and HTTP, and retries the rest.",
    )
    warn_after: DurationOrZero = setting(
        "4h",
        "How late a mail must be before its sender is warned by mail, once. Senders that get a "
        "receipt are not warned. `0`: never.",
    )
    retry_rejected: Switch = setting(False, "Treat 5xx replies as temporary.")
    can_send: Hook = setting(
        None,
        "A `module:function` that gets the receipt before each attempt. If it returns False, the "
        "mail is not sent, and becomes `superseded`.",
    )

    @model_validator(mode="after")
    def _adjust_the_unset_wait(self) -> Self:
        """If only one of the two waits is set, the default of the other gives way to it."""
        if self.retry_min > self.retry_max:
            if "retry_max" not in self.model_fields_set:
                object.__setattr__(self, "retry_max", self.retry_min)
            elif "retry_min" not in self.model_fields_set:
                object.__setattr__(self, "retry_min", self.retry_max)
        return self


class PolicySettings(Section):
    sending: Switch = setting(True, "Set it to false to refuse all new outbound mail.")
    allow: Addresses = setting(
        [], "The only addresses and @domains that may get mail. Unset: all may."
    )
    deny: Addresses = setting(
        [], "Addresses and @domains that may not get mail, even if `allow` has them."
    )
    messages: Ceiling = setting(
        None, "The most mails that are accepted in a period, such as `10000/day`."
    )
    recipients: Ceiling = setting(
        None, "The most recipients that are accepted in a period, such as `50000/day`."
    )
    per_recipient: Ceiling = setting(
        None,
        "The most mails to one address in a period, such as `5/hour`. Further mail is `refused`.",
    )


class LimitsSettings(Section):
    message_size: Annotated[int, ParsedBy(basic.parse_size)] = setting(
        "25MiB", "The size of the largest mail, after encoding. Encoding adds 37% to an attachment."
    )
    recipients: Count = setting(1000, "The most recipients of one mail.")
    hops: Count = setting(
        50, "The most Received headers in a mail. A mail with more is taken to be in a loop."
    )


class RetentionSettings(Section):
    content: Lifetime = setting(
        "7d", "How long a mail's content is kept after its last recipient is final, or `forever`."
    )
    receipts: Lifetime = setting(
        "90d",
        "How long its receipt, history and key are kept after that recipient is final, or "
        "`forever`.",
    )


class SmtpSettings(Section):
    listen: Listeners = setting(
        [], "Where to receive mail for local and backup domains: `HOST:PORT`, or a list."
    )
    submission: Listeners = setting(
        [],
        "Where accounts submit mail, usually port 587. It needs `cert` and `key`, except on a "
        "loopback or private address.",
    )
    submissions: Listeners = setting(
        [],
        "Where accounts submit mail with TLS from the first byte, usually port 465. It needs "
        "`cert` and `key`.",
    )
    dovecot_auth: File = setting(
        None, "Dovecot's auth socket, so that its users can submit mail with their IMAP password."
    )
    proxy_from: Annotated[tuple[Network, ...], ParsedBy(parse_networks)] = setting(
        [],
        "The IP addresses and ranges of your proxies. Their connections must begin with a PROXY "
        "header.",
    )
    show_submitter: Switch = setting(
        False, "Show the IP address and HELO name of an account's client in the Received header."
    )
    cert: File = setting(None, "A PEM file with the listeners' certificate and its chain.")
    key: File = setting(None, "A PEM file with the certificate's private key.")
    socket: File = setting(None, "A Unix socket, where `sendmail` hands mail to the daemon.")
    drop: File = setting(
        None,
        "The folder where `sendmail` leaves mail while the daemon is down. Unset: "
        "`/var/spool/postroom` if the settings are in `/etc/postroom/postroom.toml`, and "
        "otherwise none.",
    )
    check: Hook = setting(
        None,
        "A `module:function` that sees each incoming mail before it is accepted. It may add "
        "headers, and returns None, `Deferred` or `Rejected`.",
    )
    milters: Annotated[tuple[MilterAddress, ...], ParsedBy(parse_milters, with_folder=True)] = (
        setting(
            [],
            "The [filters](filters.md) for mail from SMTP and `sendmail`, in order: "
            "`inet:HOST:PORT` or `unix:PATH`.",
        )
    )
    milter_connect_timeout: Duration = setting(
        "30s", "How long a filter may take to accept a connection."
    )
    milter_command_timeout: Duration = setting(
        "30s", "How long a filter may take to answer an SMTP command."
    )
    milter_content_timeout: Duration = setting(
        "5m", "How long a filter may take to judge a mail's content."
    )
    refuse_dmarc_reject: Switch = setting(
        True, "Refuse mail that fails DMARC when its domain says `reject`. It needs `dns.server`."
    )
    refuse_unknown_sender_domain: Switch = setting(
        True, "Refuse mail whose envelope sender's domain does not exist. It needs `dns.server`."
    )
    callout_ttl: DurationOrZero = setting(
        "300s", "How long a backup MX remembers whether the primary server accepts a recipient."
    )
    connections: Count = setting(1000, "The most clients that are connected at once.")
    connections_per_address: Count = setting(
        50, "The most connections at once from one IP address."
    )
    idle_timeout: Duration = setting(
        "5m", "How long a client may be silent before it is disconnected."
    )


def _parse_public_url(value: object) -> str:
    """RFC 8058 §3.1 asks for https. The link must fit on one line of a header, with its token."""
    url = urlsplit(values.parse_secure_url(value, "https://mail.example.com"))
    if url.username is not None or url.query or url.fragment:
        raise ValueError("takes only a host and a path, with no @, ? or #")
    host = values.parse_host(url.hostname or "")
    place = format_host_port((host, url.port or 0)).removesuffix(":0")
    written = f"{url.scheme}://{place}{quote(url.path.rstrip('/'), '/%')}"
    if len(written) > 200:
        raise ValueError("is longer than 200 characters")
    return written


class HttpSettings(Section):
    listen: Listeners = setting(
        [],
        "Where to serve the HTTP API, the dashboard and the metrics, without TLS: `HOST:PORT`, or "
        "a list.",
    )
    public_url: Annotated[str | None, ParsedBy(optional(_parse_public_url))] = setting(
        None, "The listener's public address, for unsubscribe links. Mail with a `topic` needs it."
    )


class LocalSettings(Section):
    domains: Annotated[tuple[str, ...], ParsedBy(values.parse_domains)] = setting(
        [], "The domains whose mail is delivered here. A name without a domain gets the first."
    )
    maildir: Annotated[Path, ParsedBy(values.parse_path, with_folder=True)] = setting(
        "mail", "The folder that holds a Maildir for each mailbox."
    )
    deliver: Annotated[Endpoint | None, ParsedBy(optional(parse_lmtp), with_folder=True)] = setting(
        None,
        "An `lmtp://` server, such as Dovecot, that gets the mailboxes' mail in place of "
        "`maildir`.",
    )
    listed_only: Switch = setting(
        False,
        "Accept mail only for names that a mailbox or rule lists, even if the `deliver` server "
        "has more users.",
    )
    extension_marks: Annotated[str, ParsedBy(parse_extension_marks)] = setting(
        "+-",
        "The characters that start an address extension, as in `ann+news`. Empty: no extensions.",
    )
    before_delivery: Hook = setting(
        None,
        "A `module:function` that gets a local mail and its rule, and returns the rule to follow.",
    )
    srs: Switch = setting(
        True,
        "Forward mail with an SRS sender, so that bounces reach its author. If false, the sender "
        "is the postmaster.",
    )
    aliases: Aliases = setting(
        None,
        "An [aliases file](sendmail.md#aliases), or `off`. "
        "Unset: `/etc/aliases` with the "
        "system's settings file, and otherwise none.",
    )
    mailboxes: dict[str, LocalNames] = setting(
        {}, "The [mailboxes](#local-domains), each with the names and addresses whose mail it gets."
    )
    rules: dict[str, Rule] = setting(
        {}, "What to do with the mail for a name or an address, such as forward it."
    )

    @field_validator("rules", mode="plain")
    @classmethod
    def _parse_rules(cls, table: Mapping[str, object], info: ValidationInfo) -> dict[str, Rule]:
        mailboxes = Mailboxes(info.data["maildir"], info.data["deliver"], info.data["mailboxes"])
        return {name: parse_rule(rule, f"rules.{name}", mailboxes) for name, rule in table.items()}


class RewriteSettings(Section):
    sender: Email = setting(
        None, "The envelope sender and From of all mail from `sendmail` that leaves this host."
    )
    local_to: Email = setting(
        None,
        "The address that gets `sendmail`'s mail for root, and for any other name at this host.",
    )


class BackupSettings(Section):
    primary: Annotated[Endpoint, ParsedBy(parse_primary)] = setting(
        ..., "The domain's primary server, as `HOST` or `HOST:PORT`."
    )
    give_up: Annotated[timedelta | None, ParsedBy(optional(values.parse_duration))] = setting(
        None, "How long mail waits for the primary. Unset: `delivery.give_up`."
    )
    recipients: Annotated[frozenset[str], ParsedBy(parse_backup_recipients)] = setting(
        [], "The only names and addresses that are accepted while the primary is down. Unset: all."
    )


def _parse_suppress_for(value: object) -> timedelta | Literal["auto"] | None:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    return values.parse_duration_or_forever(value)


SuppressFor = Annotated[timedelta | Literal["auto"] | None, ParsedBy(_parse_suppress_for)]


class BouncesSettings(Section):
    domain: Domain = setting(
        None,
        "The domain that bounces come back to. Each outbound recipient gets an envelope sender of "
        "its own there.",
    )
    suppress_for: SuppressFor = setting(
        "auto",
        "How long an address gets no mail after it has proved bad or complained, or `forever`. "
        "`auto` is 1 day for a bad address, 30 days if it fails again within 90, and forever "
        "after a complaint.",
    )


_parse_token_url = partial(values.parse_secure_url, example="https://login.example.com/token")


class OAuthSettings(Section):
    token_url: Annotated[str | None, ParsedBy(optional(_parse_token_url))] = setting(
        None, "The provider's token endpoint. It must be https, except on loopback."
    )
    client_id: Text = setting(None, "The application's id at the provider.")
    client_secret: Secret = setting(None, "The application's secret.")
    scope: Text = setting(None, "The scope to ask for.")
    refresh_token: Secret = setting(
        None, "A user's refresh token. Unset: the client credentials grant is used."
    )
    token: Hook = setting(
        None,
        "A `module:function` that returns an access token. It replaces the section's other "
        "settings.",
    )


_TLS_SERVER = re.compile(r"tls://(\[[^\]]*\]|[^:/]*)(?::([^:/]*))?/?", re.IGNORECASE)
# RFC 7858 §3.1
_DNS_OVER_TLS_PORT = 853


def _parse_dns_server(value: object) -> Literal["system"] | tuple[str, int]:
    if isinstance(value, tuple) and len(value) == 2:
        value = f"tls://{format_host_port(value)}"
    written = basic.parse_text(value)
    if written.lower() == "system":
        return "system"
    match = _TLS_SERVER.fullmatch(written)
    if not match:
        raise ValueError(
            'must be "system", or a DNS over TLS server such as "tls://192.0.2.53:853" '
            'or "tls://[2001:db8::53]"'
        )
    host, port = match.groups(str(_DNS_OVER_TLS_PORT))
    number = values.parse_port(port)
    try:
        return str(ip_address(host.strip("[]"))), number
    except ValueError:
        raise ValueError(
            "needs an IP address, since a name could not be looked up yet; "
            "put the server's name in dns.name"
        ) from None


def _parse_certificate_name(value: object) -> str:
    written = basic.parse_text(value)
    try:
        return str(ip_address(written.strip("[]")))
    except ValueError:
        return basic.parse_domain(written.removesuffix("."))


def _parse_authorities(value: object, folder: Path) -> Literal["system"] | Path:
    if isinstance(value, str) and value.strip().lower() == "system":
        return "system"
    return values.parse_path(value, folder)


def _parse_selector(value: object) -> str:
    written = str(value) if type(value) is int else basic.parse_text(value)
    if not DNS_NAME.fullmatch(written.lower()):
        raise ValueError(f'{quoted(written)} cannot be part of a DNS name; use one such as "s1"')
    return written.lower()


def _parse_date(value: object) -> date:
    try:
        return date.fromisoformat(str(value).strip())
    except ValueError:
        raise ValueError("must be a date such as 2027-01-05") from None


class DnsSettings(Section):
    server: Annotated[
        Literal["system"] | tuple[str, int] | None, ParsedBy(optional(_parse_dns_server))
    ] = setting(
        None,
        "The resolver: `tls://IP[:853]`, or `system`. Unset: direct delivery waits, and senders "
        "are not checked.",
    )
    name: Annotated[str | None, ParsedBy(optional(_parse_certificate_name))] = setting(
        None, "The name that a `tls://` resolver's certificate must have."
    )
    ca_file: Annotated[
        Literal["system"] | Path | None, ParsedBy(optional(_parse_authorities), with_folder=True)
    ] = setting(
        None,
        "A PEM file with the authorities for the resolver's certificate, or `system`. A `tls://` "
        "resolver needs it.",
    )
    connect_timeout: Duration = setting("5s", "How long connecting to the resolver may take.")
    read_timeout: Duration = setting("5s", "How long the resolver may take to answer.")
    allow_private: Switch = setting(
        False, "Allow an MX or an MTA-STS policy host to have a loopback or private address."
    )


class DkimSettings(Section):
    domain: Annotated[str, ParsedBy(basic.parse_domain)] = setting(
        ..., "The domain whose mail this key signs."
    )
    selector: Annotated[str, ParsedBy(_parse_selector)] = setting(
        ..., "The key's name in DNS, where it is published at `SELECTOR._domainkey.DOMAIN`."
    )
    key: Annotated[Path, ParsedBy(values.parse_path, with_folder=True)] = setting(
        ..., "A PEM file with the private key, RSA or Ed25519."
    )
    pending: Switch = setting(
        False, "Do not sign with this key yet, since its DNS record is not published."
    )
    retired: Annotated[date | None, ParsedBy(optional(_parse_date))] = setting(
        None, "The day on which the key stopped signing. Its file is no longer read."
    )

    @property
    def signs(self) -> bool:
        return not self.pending and self.retired is None


NatsName = Annotated[str, ParsedBy(parse_nats_name)]
NatsSubject = Annotated[str, ParsedBy(parse_nats_subject)]


class NatsSettings(Section):
    url: Annotated[NatsUrl | None, ParsedBy(optional(parse_nats_url))] = setting(
        None,
        "The NATS server's URL, or a list. It may have `user:password@` or `token@`. Unset: NATS "
        "is not used.",
    )
    stream: NatsName = setting("mail", "The JetStream stream that holds the mail.")
    subject: NatsSubject = setting("portal.mail.send", "The subject that mail is published on.")
    replies: NatsSubject = setting(
        "portal.mail.received", "The subject that replies are published on."
    )
    consumer: NatsName = setting(
        "postroom", "The name of the durable consumer, which all nodes share."
    )


class PdfSettings(Section):
    theme: File = setting(None, "A Typst file that makes a PDF of each mail from NATS.")


def _parse_prefix(value: object) -> str:
    prefix = basic.parse_text(value).removesuffix("+").lower()
    if not re.fullmatch(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*", prefix) or len(prefix) > 32:
        raise ValueError(f'{quoted(prefix)} is not a name of up to 32 characters, such as "case"')
    return prefix


def _parse_jmap_url(value: object) -> str:
    written = values.parse_secure_url(value, "https://mail.example.com")
    if urlsplit(written).username is not None:
        raise ValueError("takes no credentials; give the token in a setting of its own")
    return written


def _parse_origins(value: object) -> tuple[str, ...]:
    return tuple(map(_parse_jmap_url, basic.split_names(value)))


def _parse_bearer_token(value: object) -> SecretStr:
    token = re.sub(r"(?i)^bearer +", "", values.parse_secret(value).get_secret_value())
    if not re.fullmatch(r"[!-~]+", token):
        raise ValueError("has a space, or a character that no HTTP header can hold")
    return SecretStr(token)


class RepliesSettings(Section):
    domain: Domain = setting(
        None,
        "The domain of reply addresses. It must be local, or its mail must reach "
        "`[inbox]` or the JMAP mailbox.",
    )
    prefix: Annotated[str, ParsedBy(_parse_prefix)] = setting(
        "case", "What comes before the `+` in a reply address."
    )
    jmap_url: Annotated[str | None, ParsedBy(optional(_parse_jmap_url))] = setting(
        None,
        "The JMAP server of the mailbox that gets replies. It must be https, except on loopback.",
    )
    jmap_token: Annotated[SecretStr | None, ParsedBy(optional(_parse_bearer_token))] = setting(
        None, "The bearer token for the JMAP server."
    )
    jmap_origins: Annotated[tuple[str, ...], ParsedBy(_parse_origins)] = setting(
        [], "Other servers that the JMAP server may refer to. They get the token too."
    )
    every: Duration = setting("60s", "How often the JMAP mailbox is read.")


class InboxSettings(Section):
    url: Annotated[InboxUrl | None, ParsedBy(optional(parse_inbox_url), with_folder=True)] = (
        setting(
            None,
            "An [IMAP mailbox](inbox.md) to read for replies, bounces and complaints: "
            "`imaps://USER:PASSWORD@HOST`.",
        )
    )
    every: Annotated[timedelta | None, ParsedBy(optional(values.parse_duration))] = setting(
        None, "How often `postroom serve` reads the IMAP mailbox. Unset: `replies.every`."
    )


class WebhookSettings(Section):
    url: Annotated[WebhookUrl, ParsedBy(parse_webhook_url)] = setting(
        ..., "Where events are posted. A `user:password@` in it is sent as Basic authentication."
    )
    secret: Annotated[SecretBytes, ParsedBy(parse_webhook_secret)] = setting(
        ..., f"What signs each call: `whsec_`, and then {MIN_SECRET_BYTES} bytes or more in base64."
    )
    events: Annotated[frozenset[str] | None, ParsedBy(optional(parse_event_types))] = setting(
        None, "The event types to post, such as `email.bounced`. Unset: all."
    )


TABLE_KEYS = {
    "routes": ParsedBy(parse_route_key),
    "sender_routes": ParsedBy(parse_sender_route_key),
    "domains": ParsedBy(basic.parse_domain),
    "oauth": ParsedBy(parse_oauth_name),
    "provider_events": ParsedBy(parse_section_name),
    "backup": ParsedBy(basic.parse_domain),
    "local.mailboxes": ParsedBy(parse_mailbox),
    "local.rules": ParsedBy(parse_local_name),
}
"""The tables whose keys the operator chooses, with the parser for those keys."""


class Settings(Section):
    """All the settings. `load_settings` makes them, and checks that they agree with each other."""

    store: Annotated[str, ParsedBy(values.parse_store, with_folder=True)] = setting(
        "postroom.db",
        "The SQLite file that holds the mail, or a [database's URL](#the-store).",
        secret=True,
    )
    state_dir: File = setting(
        None,
        "The folder for a worker's [send journal](guarantees.md#the-send-journal) and "
        "[progress file](backup.md#restoring-by-other-means), with a PostgreSQL store. "
        "Unset: systemd's `StateDirectory`, or else `postroom-UID` in `$TMPDIR` or `/var/tmp`.",
    )
    hostname: Annotated[str | None, ParsedBy(optional(basic.parse_hostname))] = setting(
        None,
        "This server's name, as given in EHLO. Unset: what `hostname -f` prints, though the "
        "library looks only in `/etc/hosts`.",
    )
    notify: Recipients = setting(
        None,
        "The addresses that get a [digest of problems](health.md#the-digest), or `off`. Unset: "
        "the first local domain's postmaster, or else `rewrite.local_to`. In Django: `ADMINS`.",
    )
    notify_from: Email = setting(
        None,
        "The digest's sender, unless `rewrite.sender` is set. Unset: the postmaster, or else the "
        "first address in `notify`. In Django: `SERVER_EMAIL` or `DEFAULT_FROM_EMAIL`, unless "
        "that is at localhost. [Reports by a provider](providers.md#failure-reports) have it too.",
    )
    log_format: Annotated[str, ParsedBy(values.one_of("text", "json"))] = setting(
        "text", "How `postroom serve` logs: `text`, or `json` for one object a line."
    )
    route: Route = setting(
        [],
        "Where mail goes: a [URL](#routes), or a list to try in order. Unset: mail waits.",
    )
    routes: dict[Annotated[str, TABLE_KEYS["routes"]], RequiredRoute] = setting(
        {},
        "Routes by the recipient's domain. They win over `sender_routes` and `route`.",
    )
    sender_routes: dict[Annotated[str, TABLE_KEYS["sender_routes"]], RequiredRoute] = setting(
        {}, "Routes by the envelope sender or its domain. They win over `route`."
    )
    domains: dict[Annotated[str, TABLE_KEYS["domains"]], DomainSettings] = Field(
        default_factory=dict
    )
    delivery: DeliverySettings = Field(default_factory=DeliverySettings)
    policy: PolicySettings = Field(default_factory=PolicySettings)
    limits: LimitsSettings = Field(default_factory=LimitsSettings)
    retention: RetentionSettings = Field(default_factory=RetentionSettings)
    smtp: SmtpSettings = Field(default_factory=SmtpSettings)
    local: LocalSettings = Field(default_factory=LocalSettings)
    rewrite: RewriteSettings = Field(default_factory=RewriteSettings)
    backup: dict[Annotated[str, TABLE_KEYS["backup"]], BackupSettings] = setting(
        {},
        "The domains that this server is a [backup MX](#backup-domains) for, each with its "
        "primary server.",
    )
    http: HttpSettings = Field(default_factory=HttpSettings)
    dns: DnsSettings = Field(default_factory=DnsSettings)
    bounces: BouncesSettings = Field(default_factory=BouncesSettings)
    nats: NatsSettings = Field(default_factory=NatsSettings)
    pdf: PdfSettings = Field(default_factory=PdfSettings)
    replies: RepliesSettings = Field(default_factory=RepliesSettings)
    inbox: InboxSettings = Field(default_factory=InboxSettings)
    dkim: tuple[DkimSettings, ...] = ()
    webhooks: tuple[WebhookSettings, ...] = ()
    oauth: dict[Annotated[str, TABLE_KEYS["oauth"]], OAuthSettings] = Field(default_factory=dict)
    provider_events: dict[Annotated[str, TABLE_KEYS["provider_events"]], ProviderEventsSettings] = (
        Field(default_factory=dict)
    )


SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Settings.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}

LISTS: dict[str, type[Section]] = {"dkim": DkimSettings, "webhooks": WebhookSettings}
"""The sections that may be repeated."""

NAMED: dict[str, type[Section]] = {
    "domains": DomainSettings,
    "oauth": OAuthSettings,
    "provider_events": ProviderEventsSettings,
}
"""The sections that are headed with a name of the operator's, as in `[oauth.NAME]`."""

SETTING_NAMES = (
    *Settings.model_fields,
    *(f"{name}.{key}" for name, section in SECTIONS.items() for key in section.model_fields),
)


USED_TO_SUBMIT = (
    *("store", "hostname", "limits", "policy", "local", "rewrite", "backup", "bounces.domain"),
    *("delivery.on_unknown", "delivery.can_send", "delivery.give_up", "delivery.warn_after"),
    *("smtp.check", "smtp.milters", "smtp.milter_connect_timeout"),
    *("smtp.milter_command_timeout", "smtp.milter_content_timeout"),
)
"""The settings that affect how a mail is recorded. sendmail goes on despite a mistake in others."""


def hostname(settings: Settings) -> str:
    """The name for EHLO, trace headers and reports. If it is unset, the first call looks it up."""
    return settings.hostname or full_name()


def own_domain(settings: Settings) -> str:
    """The domain that completes a bare name, such as `root`."""
    return next(iter(settings.local.domains), None) or hostname(settings)


def is_own_listener(host: str, port: int, settings: Settings) -> bool:
    """Whether connecting there would reach this server. No name is looked up."""
    listeners = (each for key in SMTP_LISTENERS for each in getattr(settings.smtp, key))
    return leads_to(host, (ours for ours, at in listeners if at == port), settings.hostname)
