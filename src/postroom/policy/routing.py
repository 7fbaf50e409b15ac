"""Where a delivery may go: local, backup, outbound or nowhere. Headers and bodies have no say.

A *destination* is one place that takes mail. A *queue* is a list of destinations, which are tried
in order. `Routing` builds both from the settings, and chooses each delivery's queue.
"""

import hashlib
import re
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property, lru_cache
from types import MappingProxyType

from postroom.config.local import POSTMASTER, mailbox_rule
from postroom.config.settings import Settings
from postroom.model.address_grammar import domain_of, fold
from postroom.model.delivery import HELD, NO_ROUTE, REPLIES, REPORTS, Delivery
from postroom.model.errors import NotFound
from postroom.model.message import Provenance, Source
from postroom.model.receipt import Receipt
from postroom.model.route import PROVIDERS, Endpoint, Handler, Rule, Scheme
from postroom.model.values import Rate, read_only, to_span
from postroom.policy import srs, verp
from postroom.policy.aliases import Aliases
from postroom.policy.families import Families, Family, parents
from postroom.policy.local_names import LocalNames
from postroom.policy.verp import ReplyAddresses

MAILDIR_QUEUE = "local"

_OWN_MAIL = Provenance(Source.LIBRARY)
# A primary trusts its backup, and might follow a route that is written into the local part.
_SENDER_ROUTING = re.compile(r"[%!@].*@")
_DOMAIN = re.compile(r"[a-z0-9_-]+(\.[a-z0-9_-]+)+")
_DIRECT_NAME = re.compile(r"mx://([^:?]+)")

# The parts of a queue's name: see `Queues`.
_FOR_DOMAIN = " > "
_NEVER, _DEFERRED = " never ", " without "
_SPARE = re.compile(rf"(.*?)(?:{_NEVER}(\d+(?:,\d+)*))?(?:{_DEFERRED}(\d+(?:,\d+)*))?", re.DOTALL)


@dataclass(frozen=True)
class Destination:
    name: str
    endpoint: Endpoint | None = None
    """None for an application's function, and for local Maildirs."""
    follows_rules: bool = False
    """It takes mail for local names, return paths or reply addresses."""
    domain: str | None = None
    """On an mx:// route, the domain whose mail servers it delivers to."""
    families: Families | None = field(default=None, compare=False, repr=False)
    family: Family | None = None
    """The section of `[domains]` that `domain` was thought to fall under when this was made."""

    @cached_property
    def is_local(self) -> bool:
        is_maildir = self.endpoint is not None and self.endpoint.scheme is Scheme.MAILDIR
        return self.follows_rules or is_maildir

    @property
    def is_direct(self) -> bool:
        return self.endpoint is not None and self.endpoint.scheme is Scheme.MX

    @property
    def is_provider(self) -> bool:
        return self.endpoint is not None and self.endpoint.is_provider

    @property
    def is_relay(self) -> bool:
        return self.endpoint is not None and not self.follows_rules and self.endpoint.is_relay

    @property
    def rewrites_mail(self) -> bool:
        """It is a provider that takes fields, and builds its own message from them."""
        provider = PROVIDERS.get(self.endpoint.scheme) if self.endpoint else None
        return provider is not None and not provider.takes_mime

    @cached_property
    def rate(self) -> Rate | None:
        if self.family and self.family.rate:
            return self.family.rate
        return self.endpoint.rate if self.endpoint else None

    @cached_property
    def connections(self) -> int | None:
        if self.family and self.family.connections:
            return self.family.connections
        return self.endpoint.connections if self.endpoint else None

    @cached_property
    def group(self) -> str:
        """The name under which it is slowed. On each route, a family counts as one domain."""
        if self.family is None or self.endpoint is None:
            return self.name
        return _with_domain(self.endpoint.name, self.family.domain)

    @cached_property
    def meter(self) -> str:
        """The name under which `rate` is counted. A family's own holds over all routes."""
        return self.family.domain if self.family and self.family.rate else self._section

    @cached_property
    def pool(self) -> str:
        """The same for `connections`."""
        return self.family.domain if self.family and self.family.connections else self._section

    @property
    def _section(self) -> str:
        """The route's own limits are shared only in a family that the settings make."""
        return self.group if self.family and self.family.has_section else self.name

    @cached_property
    def revision(self) -> str:
        return _revision(self.endpoint)

    def for_domain(self, domain: str) -> "Destination":
        """An mx:// route is one destination for each domain."""
        if not self.is_direct:
            return self
        family = self.families.assumed(domain) if self.families else None
        return replace(self, name=_with_domain(self.name, domain), domain=domain, family=family)


def _with_domain(route: str, domain: str) -> str:
    return route.replace("://", f"://{domain}", 1)


OWN_TRANSPORT = Destination("transport")


class Queues(Mapping[str, tuple[Destination, ...]]):
    """Maps a queue's name, which is stored with its mail, to its destinations.

    A name lists the destinations, as in "A, B, C". Two more kinds can be looked up, but not listed:

    - A list with mx:// has a queue for each domain: "mx://, B > example.com".
    - Mail that has tried some of its destinations is in a *spare* queue. In "A, B, C never 0
      without 1", A cannot carry the mail and B has deferred it, which leaves C.
    """

    def __init__(self) -> None:
        self._chains: dict[str, tuple[Destination, ...]] = {}
        self._direct: dict[str, tuple[Destination, ...]] = {}
        self.direct_has_fallback = False
        """In some list, another route comes after mx://."""

    def add(self, name: str, chain: tuple[Destination, ...]) -> None:
        is_direct = any(destination.is_direct for destination in chain)
        (self._direct if is_direct else self._chains)[name] = chain
        self.direct_has_fallback |= any(destination.is_direct for destination in chain[:-1])

    def to_domain(self, name: str, domain: str) -> str:
        return f"{name}{_FOR_DOMAIN}{domain}" if name in self._direct else name

    def next_destination(self, queue: str, paused: Container[str]) -> Destination | None:
        """Where the queue's mail would go now. If all its destinations are paused, the first."""
        chain = self.get(queue, ())
        return next(
            (each for each in chain if each.name not in paused), chain[0] if chain else None
        )

    def whole(self, queue: str) -> str:
        """The queue that a spare queue was made from. Any other queue is returned as it is."""
        return self._split(queue)[0]

    def without(self, queue: str, destination: str, for_good: bool = False) -> str | None:
        """The spare queue for mail that has tried this destination, or None if none is left.

        `for_good` says that the destination cannot carry the mail, and did not just defer it.
        """
        whole, never, deferred = self._split(queue)
        chain = self.get(whole, ())
        places = {index for index, each in enumerate(chain) if each.name == destination}
        never, deferred = (never | places, deferred) if for_good else (never, deferred | places)
        if for_good and len(never | deferred) == len(chain):
            # The mail goes back to the destinations that only deferred it.
            deferred = set()
        if not places or len(never | deferred) == len(chain):
            return None
        parts = ((_NEVER, never), (_DEFERRED, deferred))
        return whole + "".join(
            f"{word}{','.join(map(str, sorted(some)))}" for word, some in parts if some
        )

    def _split(self, queue: str) -> tuple[str, set[int], set[int]]:
        if queue in self._chains or (spare := _SPARE.fullmatch(queue)) is None:
            return queue, set(), set()
        never, deferred = (
            {*map(int, each.split(","))} if each else set() for each in spare.groups()[1:]
        )
        return spare[1], never, deferred

    def __getitem__(self, queue: str) -> tuple[Destination, ...]:
        if queue in self._chains:
            return self._chains[queue]
        whole, never, deferred = self._split(queue)
        if left_out := never | deferred:
            return tuple(each for index, each in enumerate(self[whole]) if index not in left_out)
        name, _, domain = queue.rpartition(_FOR_DOMAIN)
        return tuple(destination.for_domain(domain) for destination in self._direct[name])

    def __contains__(self, queue: object) -> bool:
        whole = self.whole(str(queue))
        return whole in self._chains or whole.rpartition(_FOR_DOMAIN)[0] in self._direct

    def __iter__(self) -> Iterator[str]:
        return iter(self._chains)

    def __len__(self) -> int:
        return len(self._chains)


def skips_deferring_route(queue: str) -> bool:
    """Whether it is a spare queue that leaves out a route which only deferred the mail."""
    return _DEFERRED in queue and (spare := _SPARE.fullmatch(queue)) is not None and bool(spare[3])


@lru_cache(maxsize=256)
def _revision(endpoint: Endpoint | None) -> str:
    """Changes with the settings. It is stored, so it is too short to confirm a guessed password."""
    password = endpoint.password if endpoint else None
    return hashlib.sha256(repr((endpoint, password)).encode()).hexdigest()[:4]


class RouteKind(Enum):
    LOCAL = auto()
    BACKUP = auto()
    OUTBOUND = auto()
    REPORT = auto()
    """It looks like one of our return paths, or like an SRS address."""
    REPLY = auto()
    """It looks like one of our reply addresses, in a local domain."""
    NO_SUCH_NAME = auto()
    RELAY_DENIED = auto()


@read_only
class Route:
    kind: RouteKind
    queue: str = NO_ROUTE


def local_queue(rule: Rule) -> str:
    """Each LMTP server and function has its own queue, so a slow one holds up no other mail."""
    return MAILDIR_QUEUE if rule.carrier is None else f"{MAILDIR_QUEUE}:{rule.carrier.name}"


class Routing:
    def __init__(
        self,
        settings: Settings,
        has_transport: bool = False,
        handlers: Mapping[str, Handler] = MappingProxyType({}),
    ) -> None:
        self.destinations: dict[str, Destination] = {}
        self.queues = Queues()
        self.families = Families(settings.domains)
        self._for_null_sender: dict[str, str] = {}
        """For each queue, the queue of those of its destinations that can carry a null sender."""
        self._by_domain = {key: self._add_route(route) for key, route in settings.routes.items()}
        self._by_sender = {
            key: self._add_route(route) for key, route in settings.sender_routes.items()
        }
        self._default = (
            self._add_queue((OWN_TRANSPORT,)) if has_transport else self._add_route(settings.route)
        )
        self._backup = {
            key: self._add_route((each.primary,)) for key, each in settings.backup.items()
        }
        self.aliases = Aliases(settings, handlers)
        self.names = LocalNames(settings, handlers, self.aliases.rules())
        if self.aliases.discarded:
            self._add_queue((Destination(MAILDIR_QUEUE, follows_rules=True),))
        any_mailbox = [mailbox_rule(POSTMASTER, self.names.mailboxes)] if self.names.domains else []
        for rule in (*any_mailbox, *self.names.rules().values()):
            endpoint = rule.carrier if isinstance(rule.carrier, Endpoint) else None
            self._add_queue((Destination(local_queue(rule), endpoint, follows_rules=True),))
        self.bounce_domain = settings.bounces.domain
        self._demanded_sender = settings.rewrite.sender
        if self.bounce_domain is not None or self.names.domains:
            self._add_queue((Destination(REPORTS, follows_rules=True),))
        self.replies = ReplyAddresses(settings)
        if self.replies.are_local:
            self._add_queue((Destination(REPLIES, follows_rules=True),))
        self.give_up_by_domain = {
            domain: to_span(each.give_up)
            for domain, each in settings.backup.items()
            if each.give_up
        }
        self.soonest_give_up = min(
            [to_span(settings.delivery.give_up), *self.give_up_by_domain.values()]
        )
        # These names include the fingerprint, so a worker with other routes routes the mail anew.
        self._unrouted = f"{NO_ROUTE} {self.fingerprint[:8]}"
        self._held = f"{HELD} {self.fingerprint[:8]}"
        for queue in (NO_ROUTE, self._unrouted, self._held):
            self.queues.add(queue, ())
        has_tables = self._by_domain or self._by_sender or self._backup or self.names.domains
        has_tables = has_tables or self.aliases.discarded
        is_one_list = self.queues.to_domain(self._default, "") == self._default != NO_ROUTE
        self._only_queue = is_one_list and not (has_tables or self.bounce_domain) and self._default
        """The queue of all ordinary mail, or False if the queue depends on an address."""

    def _add_route(self, route: tuple[Endpoint, ...]) -> str:
        chain = tuple(Destination(each.name, each, families=self.families) for each in route)
        queue = self._add_queue(chain)
        if verbatim := tuple(each for each in chain if not each.rewrites_mail):
            # A provider would replace the null sender, so it is the last resort.
            null = tuple(each for each in verbatim if not each.is_provider)
            self._for_null_sender[queue] = self._add_queue(null or verbatim)
        return queue

    def _add_queue(self, chain: tuple[Destination, ...]) -> str:
        name = ", ".join(destination.name for destination in chain) or NO_ROUTE
        self.queues.add(name, chain)
        for destination in chain:
            self.destinations[destination.name] = destination
            # A retry on the same route needs a queue that has only that destination.
            self.queues.add(destination.name, (destination,))
        return name

    @cached_property
    def fingerprint(self) -> str:
        """Equal for settings that put all mail in the same queues, with the same deadlines."""
        local = {name: local_queue(rule) for name, rule in self.names.rules().items()}
        tables = [sorted(each.items()) for each in (self._by_domain, self._by_sender, self._backup)]
        whole = (tables, self._default, sorted(self.names.domains), sorted(local.items()))
        tables += [[(name, MAILDIR_QUEUE)] for name in sorted(self.aliases.discarded)]
        deliver = self.names.mailboxes.deliver
        lookup = (self.names.marks, self.names.has_unlisted_users, deliver and deliver.name)
        replies = self.replies.are_local and self.replies.address("")
        return hashlib.sha256(
            repr((whole, lookup, self.bounce_domain, replies, self.soonest_give_up)).encode()
        ).hexdigest()

    @cached_property
    def has_one_remote_destination(self) -> bool:
        remote = [each for each in self.destinations.values() if not each.is_local]
        return len(remote) == 1 and not remote[0].is_direct

    @cached_property
    def local_queues(self) -> Collection[str]:
        """The queues that lead to a local destination. Local delivery has slots of its own."""
        # A dict keeps their order, which in a set would differ between processes.
        return dict.fromkeys(
            queue for queue, chain in self.queues.items() if any(each.is_local for each in chain)
        )

    @cached_property
    def limits_connections(self) -> bool:
        return any(each.connections for each in self._limited())

    def rates(self, queues: Iterable[str]) -> dict[str, Rate]:
        """The rates of the destinations that these queues lead to, by meter."""
        if not any(each.rate for each in self._limited()):
            return {}
        chains = (self.queues.get(queue, ()) for queue in queues)
        return {each.meter: each.rate for chain in chains for each in chain if each.rate}

    def _limited(self) -> tuple[Destination | Family, ...]:
        return (*self.destinations.values(), *self.families.named.values())

    def group_of(self, destination: str, host: str | None) -> str:
        """A destination's `group`, as far as the host that answered there shows it."""
        domain = _DIRECT_NAME.match(destination)
        family = domain and self.families.find(domain[1], [host] if host else [])
        return (
            destination.replace(domain[1], family.domain, 1) if domain and family else destination
        )

    def note_slowed(self, groups: Iterable[str]) -> None:
        self.families.slowed = {each[1] for each in map(_DIRECT_NAME.match, groups) if each}

    def decide(self, recipient: str, sender: str, provenance: Provenance) -> Route:
        domain = domain_of(recipient)
        if provenance.source is Source.COPY:
            if not self.names.domains:
                return Route(RouteKind.NO_SUCH_NAME)
            return Route(RouteKind.LOCAL, local_queue(self.names.rule_for_copy(recipient)))
        if domain == self.bounce_domain and verp.looks_like_return_path(recipient):
            return Route(RouteKind.REPORT, REPORTS)
        if domain in self.names.domains:
            # This comes before the names, since a catch-all would take these addresses too.
            if srs.looks_rewritten(recipient):
                return Route(RouteKind.REPORT, REPORTS)
            if domain == self.replies.domain and self.replies.extension_of(recipient):
                return Route(RouteKind.REPLY, REPLIES)
            if (first := next(self.names.targets(recipient), None)) is None:
                return Route(RouteKind.NO_SUCH_NAME)
            return Route(RouteKind.LOCAL, local_queue(first.rule))
        is_from_host = self.aliases.discarded and provenance.source is Source.SENDMAIL
        if is_from_host and self.aliases.discards(recipient):
            return Route(RouteKind.LOCAL, MAILDIR_QUEUE)
        trusted = provenance.authenticated or provenance.internal
        if queue := self._backup.get(domain):
            if trusted or not _SENDER_ROUTING.search(recipient):
                return Route(RouteKind.BACKUP, queue)
            return Route(RouteKind.RELAY_DENIED)
        # The open-relay guard. No setting turns it off.
        if not trusted:
            return Route(RouteKind.RELAY_DENIED)
        queue = self._queue_for_domain(domain) or self._outbound_queue(sender)
        if not sender:
            queue = self._for_null_sender.get(queue, queue)
        return Route(RouteKind.OUTBOUND, self.queues.to_domain(queue, domain))

    def is_inbound(self, recipient: str) -> bool:
        return self.decide(recipient, "", _OWN_MAIL).kind is not RouteKind.OUTBOUND

    def stays_inbound(self, recipient: str) -> bool:
        """Whether its mail takes no outbound route, even after the forwards of local names."""
        pending = [fold(recipient)]
        seen = set(pending)
        for address in pending:
            if not self.is_inbound(address):
                return False
            if domain_of(address) in self.names.domains:
                targets = self.names.targets(address)
                new = {fold(each) for target in targets for each in target.rule.forwards} - seen
                seen |= new
                pending += new
        return True

    def is_governed(self, delivery: Delivery) -> bool:
        """Whether the suppression list applies. It spares forwards, bounces and inbound mail."""
        return not (delivery.meta.provenance.internal or self.is_inbound(delivery.address))

    def return_path(self, delivery: Delivery, destination: str) -> str | None:
        """The VERP sender, if any. A null sender stays null, and a provider uses its own."""
        known = self.destinations.get(destination)
        is_provider = known is not None and known.is_provider
        if self.bounce_domain is None or is_provider or not delivery.meta.sender:
            return None
        meta = delivery.meta
        if meta.provenance.source is Source.FORWARD and srs.looks_rewritten(meta.sender):
            return None
        is_of_host = meta.provenance.source is Source.SENDMAIL or meta.provenance.internal
        if is_of_host and meta.sender == self._demanded_sender:
            # The smarthost takes no other sender.
            return None
        # A copy is for a user of the LMTP server, whose domain need not be local.
        is_copy = meta.provenance.source is Source.COPY
        is_outbound = not (is_copy or self.is_inbound(delivery.address))
        return verp.make_return_path(delivery, self.bounce_domain) if is_outbound else None

    def destinations_for(self, recipient: str, sender: str) -> tuple[Destination, ...]:
        """Where the process's own mail would go."""
        return self.queues[self.decide(recipient, sender, _OWN_MAIL).queue]

    def queues_for(self, receipt: Receipt) -> set[str]:
        return {
            self.decide(each.address, receipt.sender, _OWN_MAIL).queue
            for each in receipt.recipients
        }

    def _queue_for_domain(self, domain: str) -> str | None:
        for key in (domain, *parents(domain)) if self._by_domain else ():
            if queue := self._by_domain.get(key):
                return queue
        return None

    def _outbound_queue(self, sender: str) -> str:
        if self._by_sender and sender:
            for key in (fold(sender), *sender_keys(domain_of(sender))):
                if queue := self._by_sender.get(key):
                    return queue
        return self._default

    def queue_of(self, delivery: Delivery) -> str:
        meta = delivery.meta
        if meta.suspended:
            return self._held
        if delivery.same_route:
            return self._queue_of_only(delivery.destination or "", domain_of(delivery.address))
        if self._only_queue and meta.provenance.authenticated and meta.sender:
            queue = self._only_queue
        else:
            queue = self.decide(delivery.address, meta.sender, meta.provenance).queue
        if (current := delivery.queue) and current != queue and self.queues.whole(current) == queue:
            # Mail stays in its spare queue.
            return current
        return self._unrouted if queue == NO_ROUTE else queue

    def _queue_of_only(self, destination: str, domain: str) -> str:
        if destination in self.destinations:
            return destination
        # An mx:// route is known by its name without the domain.
        route = self.destinations.get(destination.replace(f"://{domain}", "://", 1))
        is_direct = route is not None and route.is_direct
        return self.queues.to_domain(route.name, domain) if route and is_direct else self._held

    def find(self, typed: str) -> Destination:
        """The destination that a person means: by its name, its host, or a domain it serves."""
        wanted = typed.strip().rstrip("/").casefold()
        fixed = [each for each in self.destinations.values() if not each.is_direct]
        matches = [each for each in fixed if wanted in _spellings(each)]
        host = wanted.removeprefix("mx://").lstrip("@")
        domain = domain_of(fold("@" + re.split("[:?]", host)[0]))
        if not matches and (queue := self._backup.get(domain) or self._queue_for_domain(domain)):
            matches = list(self.queues[self.queues.to_domain(queue, domain)])
        if not matches and _DOMAIN.fullmatch(domain):
            # An mx:// under [routes] takes only its own domain's mail, so it is left out here.
            queues = (self._default, *self._by_sender.values())
            chains = (self.queues[self.queues.to_domain(queue, domain)] for queue in queues)
            direct = {each.name: each for chain in chains for each in chain if each.is_direct}
            matches = list(direct.values())
        if len(matches) > 1:
            matches = [each for each in matches if each.name == wanted] or matches
        if len(matches) == 1:
            return matches[0]
        problem = "more than one destination has" if matches else "no destination has"
        known = matches or [each.for_domain("DOMAIN") for each in self.destinations.values()]
        names = ", ".join(each.name for each in known)
        # What was typed is not repeated, since it may be a URL with its password.
        raise NotFound(f"{problem} that name; " + (f"use {names}" if names else "no route is set"))


def sender_keys(domain: str) -> list[str]:
    """The keys of `sender_routes` that cover a whole domain, the most specific first."""
    return [f"@{each}" for each in (domain, *parents(domain))]


def _spellings(destination: Destination) -> set[str]:
    names = {destination.name}
    if (endpoint := destination.endpoint) and endpoint.host:
        names |= {endpoint.host, f"{endpoint.host}:{endpoint.port}"}
        names |= {f"{endpoint.scheme}://{name}" for name in names}
    return {name.casefold() for name in names}
