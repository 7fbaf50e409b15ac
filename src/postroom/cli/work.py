"""`postroom serve` and `postroom tick`."""

from functools import partial

import click

from postroom.cli.daemon import run_daemon
from postroom.cli.exits import Exit, leave
from postroom.cli.opening import open_existing
from postroom.cli.options import chosen_config, host_settings, json_option
from postroom.cli.signals import winding_down_on_signals
from postroom.cli.terminal import print_json, say
from postroom.config import load_settings


@click.command()
def serve() -> None:
    """Deliver mail until stopped.

    Logs to stderr, and logs `ready` once it is up. SIGHUP reloads the settings. SIGTERM and SIGINT
    let attempts that may have sent their mail finish, and give the others back.
    """
    run_daemon(partial(load_settings, chosen_config(), host_settings()))


@click.command()
@json_option
def tick(as_json: bool) -> None:
    """Attempt all that is due, once, and exit.

    For cron. It prints nothing if nothing was due.
    """
    with open_existing() as service, winding_down_on_signals(service):
        report = service.tick()
        if as_json:
            print_json(report.to_dict())
        elif ends := [f"{number:,} {end}" for end, number in report.to_dict().items() if number]:
            say(", ".join(ends))
    leave(Exit.FAILED if report.rejected or report.unknown else Exit.DONE)
