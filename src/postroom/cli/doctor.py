"""`postroom doctor`: checks the settings, store, workers, routes, certificate and DNS records."""

import asyncio
import os
import re
import stat
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from pathlib import Path

import click
from cryptography import x509

from postroom.cli.common import host_settings, json_option, read_settings, with_host_commands
from postroom.cli.daemon_settings import daemon_environment, unseen_settings
from postroom.cli.exits import Exit, exit_with
from postroom.cli.terminal import only_printing, print_json, say
from postroom.config.load import Layer, environment_file
from postroom.config.settings import Settings, hostname, own_domain
from postroom.config.values import store_file, store_name
from postroom.dns.checks import look_up, outbound_endpoints, wanted_records
from postroom.inbox.imap_client import ImapConnection
from postroom.inbox.poller import MailboxError
from postroom.mime.dkim import SigningKey
from postroom.model.checks import Check, CheckResult, CheckStatus
from postroom.model.delivery import Status
from postroom.model.errors import InvalidInput, PostroomError
from postroom.model.message import Provenance, Source
from postroom.model.receipt import Finding, FindingKind, Stats
from postroom.model.results import Phase, Result
from postroom.model.route import Endpoint, Scheme
from postroom.model.text import counted, printable
from postroom.outbox.drop import daemon_user, has_mail, repair_advice
from postroom.outbox.outbox import context_of, open_for_command
from postroom.outbox.pickup import daemon_paths
from postroom.policy.health import URGENT
from postroom.policy.routing import Destination, RouteKind, Routing
from postroom.policy.verp import ReplyAddresses
from postroom.server.sockets import Certificate
from postroom.transports.connection import Timeouts, why_unusable
from postroom.transports.oauth import TokenSource, token_source
from postroom.transports.signing import load_key
from postroom.transports.smtp import RelayConnector, has_credentials
from postroom.worker.background import new_event_loop
from postroom.worker.bounces import digest_recipients
from postroom.worker.transport_services import CommandNotes


@click.command()
@json_option
@only_printing()
def doctor(as_json: bool) -> None:
    """Check the whole set-up, and say how to fix each fault.

    It checks the settings, store, worker, routes, certificate and DNS records. It logs in to relays
    and the inbox but sends no mail, and exits 1 if a check failed.
    """
    order = list(Check)
    results = sorted(_examine(), key=lambda result: order.index(result.check))
    failed = any(result.status is CheckStatus.FAIL for result in results)
    if as_json:
        print_json({"ok": not failed, "checks": [asdict(result) for result in results]})
    else:
        for result in results:
            say(with_host_commands(str(result)))
    exit_with(Exit.FAILED if failed else Exit.DONE)


def _examine() -> list[CheckResult]:
    sources: list[CheckResult] = []
    secrets: list[CheckResult] = []

    def noting_sources(file: Layer) -> Layer | None:
        found = daemon_environment(file)
        sources.extend(_check_sources(file, found))
        secrets.extend(_check_secrets(file))
        return found

    try:
        settings = read_settings(inherit=noting_sources)
    except InvalidInput as error:
        others = (check for check in Check if check not in (Check.SETTINGS, Check.INBOX))
        skipped = (check.skipped("the settings do not load") for check in others)
        return [Check.SETTINGS.fail(str(error), None), *skipped]
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        results = [
            _check_settings(settings),
            *sources,
            *secrets,
            *_check_route_variable(),
            *_check_host_mail(settings),
            *runner.run(_check_network(settings)),
            *check_queue(settings),
            check_certificate(settings, datetime.now(UTC)),
        ]
    if not settings.route and any(each.status is CheckStatus.WARN for each in sources):
        unseen = Check.ROUTE.skipped("`route` may be among the settings that this user cannot see")
        results = [unseen if each == _NO_ROUTE else each for each in results]
    return results


def _check_settings(settings: Settings) -> CheckResult:
    if problem := ReplyAddresses(settings).problem:
        return Check.SETTINGS.warn(problem, "complete [replies], or remove it")
    sends_out = any(each.scheme is not Scheme.MAILDIR for each in outbound_endpoints(settings))
    if sends_out and settings.notify is None and not digest_recipients(settings, Routing(settings)):
        fix = 'set `notify` to your address, or to "off" if you watch the metrics'
        return Check.SETTINGS.warn("nobody gets a mail when mail is late or fails", fix)
    return Check.SETTINGS.ok("they load, and agree with each other")


def _check_sources(file: Layer, inherited: Layer | None) -> Iterator[CheckResult]:
    """Says if the daemon has settings beside those in its file, but never what they are."""
    if inherited is None and (closed := environment_file(file)):
        detail = f"this user cannot read {closed}, so the daemon may have other settings"
        yield Check.SETTINGS.warn(detail, "run this as root")
    elif unseen := unseen_settings(file, inherited):
        detail = f"the daemon also has {printable(', '.join(unseen))} from its environment"
        yield Check.SETTINGS.warn(detail, "to check those too, run this as the daemon's user")
    elif inherited is not None and inherited.values:
        place = inherited.file or "the running daemon's environment"
        yield Check.SETTINGS.ok(f"{place} adds {', '.join(inherited.values)}")


_SECRET_KEYS = ("secret", "password", "client_secret", "refresh_token", "jmap_token")
_WITH_SECRET_KEYS = ("oauth", "provider_events", "replies", "webhooks")
# With OAuth, a URL has only the user's name before its @.
_URL_WITH_LOGIN = re.compile(r"\s*[\w+]+://[^/?#]+@(?!.*[?&]oauth=)", re.IGNORECASE)


def _check_secrets(file: Layer) -> Iterator[CheckResult]:
    names = [name for name, value in file.values.items() if _has_secret(name, name, value)]
    if names and file.file is not None and _is_readable_by_all(file.file.resolve()):
        detail = f"every user can read {file.file}, which has a secret in {', '.join(names)}"
        fix = "give that in a POSTROOM_ variable; or `chmod o-r` the file, unless sendmail reads it"
        yield Check.SETTINGS.warn(printable(detail), fix)


def _has_secret(section: str, key: str, value: object) -> bool:
    if isinstance(value, dict):
        return any(_has_secret(section, *each) for each in value.items())
    if isinstance(value, list):
        return any(_has_secret(section, key, each) for each in value)
    is_named = section in _WITH_SECRET_KEYS and key in _SECRET_KEYS
    return isinstance(value, str) and (is_named or bool(_URL_WITH_LOGIN.match(value)))


def _is_readable_by_all(path: Path) -> bool:
    with suppress(OSError):
        may_enter = all(folder.stat().st_mode & stat.S_IXOTH for folder in path.parents)
        return may_enter and bool(path.stat().st_mode & stat.S_IROTH)
    return False


def _check_route_variable() -> Iterator[CheckResult]:
    """A route that is left over from development would keep real mail from leaving."""
    given, variable = host_settings().get("route"), os.environ.get("POSTROOM_ROUTE")
    # The site may have built its own route from the variable.
    if given and variable and variable not in str(given):
        detail = "POSTROOM_ROUTE is ignored, since the site's POSTROOM setting has a route"
        yield Check.SETTINGS.warn(detail, "remove that route, or turn DEBUG off if that sets it")


def _check_host_mail(settings: Settings) -> Iterator[CheckResult]:
    routing, rewrite = Routing(settings), settings.rewrite
    for problem in routing.aliases.problems():
        yield Check.SETTINGS.warn(problem, "change that, and run `newaliases`")
    if rewrite.sender or routing.aliases.is_in_use:
        root = f"root@{own_domain(settings)}"
        to = routing.aliases.recipients(root)
        kinds = {routing.decide(each, "", Provenance(Source.SENDMAIL)).kind for each in to}
        is_unread = to == (root,) and kinds == {RouteKind.OUTBOUND}
        if not to or is_unread or RouteKind.NO_SUCH_NAME in kinds:
            fix = "set rewrite.local_to to a person's address, or give root an alias"
            yield Check.SETTINGS.warn(f"mail for {root} may reach nobody", fix)
        else:
            yield Check.SETTINGS.ok(f"mail for root goes to {printable(', '.join(to))}")


async def _check_network(settings: Settings) -> list[CheckResult]:
    routes, domains = await asyncio.gather(check_routes(settings), check_domains(settings))
    # This comes after the routes, since both may use one refresh token.
    return routes + domains + await check_inbox(settings)


# The certificate.


_EXPIRY_WARNING = timedelta(days=14)


def check_certificate(settings: Settings, now: datetime) -> CheckResult:
    smtp = settings.smtp
    if smtp.cert is None:
        if not smtp.listen:
            return Check.CERTIFICATE.skipped("smtp.cert and smtp.listen are unset")
        fix = f"get one for {hostname(settings)}, and set smtp.cert and smtp.key"
        return Check.CERTIFICATE.warn("there is none, so mail arrives unencrypted", fix)
    try:
        Certificate(smtp.cert, smtp.key)
        leaf = x509.load_pem_x509_certificates(smtp.cert.read_bytes())[0]
        return _check_leaf(leaf, smtp.cert, hostname(settings), now)
    except (InvalidInput, OSError, ValueError) as error:
        fix = "set smtp.cert and smtp.key to a PEM pair that Postroom's user may read"
        return Check.CERTIFICATE.fail(str(error), fix)


def _check_leaf(leaf: x509.Certificate, file: Path, host: str, now: datetime) -> CheckResult:
    start, end = leaf.not_valid_before_utc, leaf.not_valid_after_utc
    if now > end:
        return Check.CERTIFICATE.fail(f"{file} expired on {end:%Y-%m-%d}", "renew it")
    if now < start:
        fix = "check this machine's clock"
        return Check.CERTIFICATE.fail(f"{file} is not valid before {start:%Y-%m-%d %H:%M} UTC", fix)
    names = _certificate_names(leaf)
    if host not in names and f"*.{host.partition('.')[2]}" not in names:
        detail = f"{file} is for {', '.join(names) or 'no name'}, not {host}"
        return Check.CERTIFICATE.fail(detail, f"get one for {host}, or correct `hostname`")
    # A short-lived certificate gets the warning only in the last quarter of its life.
    if end - now < min(_EXPIRY_WARNING, (end - start) / 4):
        return Check.CERTIFICATE.warn(f"{file} expires on {end:%Y-%m-%d}", "renew it")
    return Check.CERTIFICATE.ok(f"{file} fits its key, and names {host} until {end:%Y-%m-%d}")


def _certificate_names(leaf: x509.Certificate) -> list[str]:
    try:
        others = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        return []
    return [name.lower() for name in others.get_values_for_type(x509.DNSName)]


# The store and its workers.

_CHECK_FOR_FINDING = {
    FindingKind.UNKNOWN: Check.STORE,
    FindingKind.HELD: Check.STORE,
    FindingKind.QUARANTINED: Check.STORE,
    FindingKind.FILTER_FAILING: Check.WORKER,
    FindingKind.STALLED: Check.STORE,
    FindingKind.DEFERRED: Check.STORE,
    FindingKind.FAILURES: Check.STORE,
    FindingKind.NO_WORKER: Check.WORKER,
    FindingKind.DROPPED: Check.WORKER,
    FindingKind.WEBHOOK_FAILING: Check.WORKER,
    FindingKind.SOURCE_UNREAD: Check.WORKER,
    FindingKind.NO_ROUTE: Check.ROUTE,
    FindingKind.ACCOUNT_REFUSED: Check.ROUTE,
    FindingKind.SENDER_REFUSED: Check.ROUTE,
    FindingKind.PAUSED: Check.ROUTE,
    FindingKind.DESTINATION_FAILING: Check.ROUTE,
}


def check_queue(settings: Settings) -> Iterator[CheckResult]:
    yield from _check_drop_folder(settings)
    try:
        with open_for_command(settings, create=False) as outbox:
            stats, accounts = outbox.stats(), context_of(outbox).store.accounts()
    except PostroomError as error:
        yield _explain_unopened(store_file(settings.store), error)
        yield Check.WORKER.skipped("workers are known only through the store")
        if (file := store_file(settings.store)) and not os.path.lexists(file):
            yield from _check_rules(settings, ())
        return
    yield _check_store(settings.store, stats)
    yield from _check_rules(settings, {each.name for each in accounts})
    if stats.workers:
        yield Check.WORKER.ok(f"{counted(stats.workers, 'worker')} running")
    elif all(each.kind is not FindingKind.NO_WORKER for each in stats.findings):
        yield Check.WORKER.warn("none is running", "start one with `postroom serve`")
    for found in stats.findings:
        if found.kind is FindingKind.NO_ROUTE and settings.route:
            # The finding stands until a worker that has the route has seen the mail.
            fix = "`route` is set here, so start the worker with these settings, or restart it"
            yield Check.ROUTE.warn(found.summary, fix)
        else:
            yield _from_finding(found)


def _check_rules(settings: Settings, accounts: Container[str]) -> Iterator[CheckResult]:
    for name, rule in settings.local.rules.items():
        for account in rule.accounts:
            if account not in accounts:
                detail = f"mail for {name} waits, since its rule's account {account} does not exist"
                fix = f"correct local.rules, or make it with `postroom account add {account}`"
                yield Check.ROUTE.fail(detail, fix)


def _check_drop_folder(settings: Settings) -> Iterator[CheckResult]:
    """Checks the folder's owner, since only it and root can take other users' mail from there."""
    if settings.smtp.drop is None or not os.access(settings.smtp.drop, os.F_OK):
        return
    folder, owner = str(settings.smtp.drop), settings.smtp.drop.stat().st_uid
    daemon = daemon_user(daemon_paths(settings), folder)
    uid, gid = (daemon.st_uid, daemon.st_gid) if daemon else (os.geteuid(), os.getegid())
    # With PostgreSQL the daemon's user is a weak guess, so only a folder of root's counts as wrong.
    is_wrong = owner == 0 or (os.geteuid() == uid and store_file(settings.store) is not None)
    if uid not in (0, owner) and is_wrong:
        detail = f"the drop folder {folder} belongs to uid {owner}, not to the daemon's uid {uid}"
        # Unless mail is stuck or we are that user, the daemon may be root, which can take any mail.
        is_certain = os.geteuid() == uid or has_mail(folder)
        report = Check.WORKER.fail if is_certain else Check.WORKER.warn
        yield report(detail, repair_advice(folder, uid, gid))


def can_write(path: Path) -> bool:
    """Whether this user could make files in that folder, after making the folder if need be."""
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    return os.access(nearest, os.W_OK | os.X_OK) and nearest.is_dir()


def _explain_unopened(path: Path | None, error: PostroomError) -> CheckResult:
    if path is None:
        fix = "check `store`; in a database that exists, `postroom serve` makes the tables"
        return Check.STORE.fail(str(error), fix)
    if os.path.lexists(path):
        return Check.STORE.fail(str(error), "check `store`, and run this as Postroom's user")
    if not can_write(path.parent):
        fix = "set `store` to a file in a folder that Postroom's user may write"
        return Check.STORE.fail(f"{path} does not exist, and cannot be made", fix)
    fix = "run `postroom serve`, which makes it, or correct `store`"
    return Check.STORE.warn(f"{path} does not exist yet", fix)


def _check_store(store: str, stats: Stats) -> CheckResult:
    name, path = store_name(store), store_file(store)
    if path and not (os.access(path, os.W_OK) and can_write(path.parent)):
        fix = "run this as Postroom's user, who must be able to write it and its folder"
        return Check.STORE.fail(f"{path} cannot be written", fix)
    queued = counted(stats.recipients[Status.QUEUED], "queued recipient")
    return Check.STORE.ok(f"{name} has {queued}")


def _from_finding(found: Finding) -> CheckResult:
    check, step = _CHECK_FOR_FINDING[found.kind], found.next_step.removesuffix(".")
    detail = found.summary
    if found.cause and f"({found.cause})" not in detail:
        detail += f" ({found.cause})"
    fix = step[0].lower() + step[1:]
    return check.fail(detail, fix) if found.kind in URGENT else check.warn(detail, fix)


# The routes.

# A worker would wait for minutes, but here a person is waiting.
_SECONDS_TO_LOG_IN = 30
_FIXES = {
    Phase.TLS: "check the route's scheme (smtps:// for port 465, smtp+starttls:// for 587), "
    "host name and ca_file",
    Phase.AUTH: "check the route's user name, and its password or token",
}
_NO_ROUTE = Check.ROUTE.warn(
    "`route` is unset, so outbound mail that no other route covers waits",
    "set it to a relay's URL, or to mx://",
)
_USUAL_FIX = "check the route's scheme, host and port, and that the server is up"


async def check_routes(settings: Settings) -> list[CheckResult]:
    """Checks each place that mail is handed to, as far as is possible without a mail."""
    local = settings.local
    carriers = [local.deliver, *(rule.carrier for rule in local.rules.values())]
    endpoints = [
        *outbound_endpoints(settings),
        *(backup.primary for backup in settings.backup.values()),
        *(carrier for carrier in carriers if isinstance(carrier, Endpoint)),
    ]
    results = await asyncio.gather(
        *(_check_endpoint(each, settings) for each in dict.fromkeys(endpoints))
    )
    if settings.domains and all(each.scheme is not Scheme.MX for each in endpoints):
        detail = "[domains] limits direct delivery only, and no route is mx://"
        results.append(Check.ROUTE.warn(detail, "for a relay, use its `rate` and `connections`"))
    if not settings.route:
        results.insert(0, _NO_ROUTE)
    elif settings.smtp.listen and all(
        Destination(each.name, each).rewrites_mail for each in settings.route
    ):
        detail = "`route` carries no failure reports to those who write to smtp.listen"
        results.append(Check.ROUTE.warn(detail, "add an SMTP route to it"))
    return results


async def _check_endpoint(endpoint: Endpoint, settings: Settings) -> CheckResult:
    name = endpoint.name
    if problems := [*filter(None, map(why_unusable, endpoint.source))]:
        fix = "add the address to an interface, or correct `source`"
        return Check.ROUTE.fail(f"{name}: {'; '.join(problems)}", fix)
    if endpoint.scheme is Scheme.MX:
        if settings.dns.server is None:
            fix = 'set dns.server to "system", or to a tls:// resolver'
            return Check.ROUTE.fail(f"{name} has no resolver, so its mail waits", fix)
        return Check.ROUTE.ok(f"{name} has a resolver; `postroom probe` shows if mail gets out")
    if endpoint.is_provider:
        return Check.ROUTE.ok(f"{name} is set; `postroom probe` shows if it takes our mail")
    if endpoint.scheme is Scheme.MAILDIR:
        if endpoint.path and can_write(endpoint.path):
            return Check.ROUTE.ok(f"{name} can be written")
        return Check.ROUTE.fail(f"{name} cannot be written", "name a folder of Postroom's user")
    try:
        async with asyncio.timeout(_SECONDS_TO_LOG_IN):
            return await _log_in(endpoint, settings)
    except TimeoutError:
        return Check.ROUTE.fail(f"{name} is not ready after {_SECONDS_TO_LOG_IN} s", _USUAL_FIX)


async def _log_in(endpoint: Endpoint, settings: Settings) -> CheckResult:
    notes = CommandNotes(settings.store)
    tokens = token_source(settings.oauth[endpoint.oauth], notes) if endpoint.oauth else None
    connection = await RelayConnector(
        endpoint, hostname(settings), tokens, None, Timeouts()
    ).connect()
    if isinstance(connection, Result):
        fix = _FIXES.get(connection.reply.phase, _USUAL_FIX) if connection.reply else _USUAL_FIX
        return Check.ROUTE.fail(f"{endpoint.name}: {connection.reply}", fix)
    try:
        await connection.quit()
    finally:
        connection.abort()
    login = ", and takes our login" if has_credentials(endpoint) else ""
    return Check.ROUTE.ok(f"{endpoint.name} answers ({connection.tls or 'no TLS'}){login}")


# The inbox.


async def check_inbox(settings: Settings) -> list[CheckResult]:
    """Logs in and lists the folders, but opens none."""
    if (url := settings.inbox.url) is None:
        return []

    async def tokens(oauth: str) -> TokenSource:
        return token_source(settings.oauth[oauth], CommandNotes(settings.store))

    name, connection = url.server.name, ImapConnection(url, tokens)
    try:
        async with asyncio.timeout(_SECONDS_TO_LOG_IN):
            await connection.open()
            folders = printable(", ".join(await connection.folders()), 300)
    except (MailboxError, TimeoutError) as error:
        cause = str(error) or f"it is not ready after {_SECONDS_TO_LOG_IN} s"
        return [Check.INBOX.fail(f"{name}: {cause}", "check inbox.url, and that server")]
    finally:
        await connection.close()
    kinds = "bounces and complaints" if settings.replies.domain is None else "replies and reports"
    return [Check.INBOX.ok(f"{name} takes our login; {kinds} are read from {folders}")]


# DNS records.

_NO_RESOLVER = 'dns.server is unset; set it to "system", or to a tls:// resolver'
_NO_SENDERS = "no domain is local or has a DKIM key"
_WHY_SKIPPED = {
    Check.ADDRESS: "this server neither listens for mail nor sends directly",
    Check.MX: "this server listens for no local, backup or bounce domain",
    Check.SPF: _NO_SENDERS,
    Check.DKIM: _NO_SENDERS,
    Check.DMARC: _NO_SENDERS,
    Check.REVERSE_DNS: "no address is known to send directly",
}


async def check_domains(settings: Settings) -> list[CheckResult]:
    keys, results = _load_keys(settings)
    has_resolver = settings.dns.server is not None
    if has_resolver:
        results += _unsigned_domains(settings)
        found = await look_up(settings, wanted_records(settings, keys))
        results += [*found.host, *found.records]
    covered = {result.check for result in results}
    # Someone who only sends through a relay must not be told to set up a resolver.
    needs_resolver = not has_resolver and bool(
        settings.smtp.listen
        or wanted_records(settings, keys)
        or any(each.scheme is Scheme.MX for each in outbound_endpoints(settings))
    )
    return results + [
        check.skipped(_NO_RESOLVER if needs_resolver else reason)
        for check, reason in _WHY_SKIPPED.items()
        if check not in covered
    ]


def _load_keys(settings: Settings) -> tuple[list[SigningKey], list[CheckResult]]:
    keys, results = [], []
    for section in (each for each in settings.dkim if each.retired is None):
        try:
            keys.append(load_key(section))
        except InvalidInput as error:
            results.append(Check.DKIM.fail(error.problem, None))
    return keys, results


def _unsigned_domains(settings: Settings) -> Iterator[CheckResult]:
    for domain in settings.local.domains:
        if not any(key.signs and f".{domain}".endswith(f".{key.domain}") for key in settings.dkim):
            fix = f"run `postroom dkim add {domain}`, unless a relay signs for it"
            yield Check.DKIM.warn(f"{domain} has no key, so its mail leaves unsigned", fix)
