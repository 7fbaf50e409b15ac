"""`postroom template`: storing templates from files, looking at them, and trying them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import click

from postroom.cli.common import (
    format_time,
    json_option,
    language_option,
    open_existing,
    parse_variables,
    read_settings,
    refuse_store_beside_django,
    variable_options,
)
from postroom.cli.exits import Exit, exit_with, naming_flags
from postroom.cli.terminal import (
    only_printing,
    print_facts,
    print_json,
    print_json_array,
    print_result,
    print_table,
    print_text,
    remark,
    say,
    warn,
)
from postroom.config.values import store_file
from postroom.model.errors import NotFound
from postroom.model.template import PushedTemplate, Template, parse_language
from postroom.outbox.outbox import open_for_command
from postroom.outbox.template_files import TemplateFilesError, TemplateFolder
from postroom.outbox.templates import no_such_template, parse_name, variant_label

_PARTS = ("subject", "text", "html")
_FLAGS = {"name": "NAME", "language": "--language", "version": "--version", "variables": "--var"}

_version_option = click.option("--version", type=int, metavar="N", help="Default: the current one.")
_part_option = click.option(
    "--part",
    type=click.Choice(_PARTS, case_sensitive=False),
    help="Print this part alone, to save it in a file.",
)


@click.group()
def template() -> None:
    """Store templates from files, look at them, and try them."""


@template.command()
@click.argument("folder", metavar="DIR")
@click.option("--dry-run", is_flag=True, help="Check the files and show the changes; store none.")
@click.option("--draft", is_flag=True, help="Store new versions, but leave them to `publish`.")
@json_option
def push(folder: str, dry_run: bool, draft: bool, as_json: bool) -> None:
    """Check a folder of template files, and store all of them or none.

    The files are NAME.html, NAME.txt, NAME.subject and NAME.toml, with a language as in
    NAME.nb.html. Only a change makes a new version.
    """
    try:
        pushed, stored = _push(folder, not draft, dry_run)
    except TemplateFilesError as mistakes:
        for error in mistakes.errors:
            warn(str(error))
        exit_with(Exit.REFUSED)
    if as_json:
        print_json_array(each.to_dict() for each in pushed)
    else:
        for each in pushed:
            if each.change != "unchanged":
                label = variant_label(each.name, each.language)
                say(f"{each.change:<10} {label}, version {each.version}")
        counts = Counter(each.change for each in pushed)
        summary = ", ".join(f"{count:,} {change}" for change, count in sorted(counts.items()))
        say(f"{summary}; nothing was stored." if dry_run else f"{summary}.")
    _explain_leftovers(pushed, stored)


def _push(folder: str, publish: bool, dry_run: bool) -> tuple[list[PushedTemplate], list[Template]]:
    settings = read_settings()
    if (file := store_file(settings.store)) and not file.exists():
        # Neither a mistake nor a dry run may leave a new store behind.
        planned = TemplateFolder(folder).plan([], publish)
        if dry_run:
            return planned, []
    refuse_store_beside_django(settings)
    with open_for_command(settings, create=not dry_run) as outbox:
        stored = outbox.templates()
        return outbox.push_templates(folder, publish=publish, dry_run=dry_run), stored


def _explain_leftovers(pushed: Sequence[PushedTemplate], stored: Sequence[Template]) -> None:
    """A language whose files were deleted is still sent, and nothing else would show that."""
    names, variants = {each.name for each in pushed}, {(it.name, it.language) for it in pushed}
    for each in stored:
        if each.is_current and each.name in names and (each.name, each.language) not in variants:
            label = variant_label(each.name, each.language)
            remark(f"{label} has no files, but stays in use until `postroom template remove`.")


def _state(each: Template) -> str:
    return "current" if each.is_current else "earlier" if each.published_at else "draft"


@template.command("list")
@click.argument("name", required=False)
@json_option
@only_printing()
def list_templates(name: str | None, as_json: bool) -> None:
    """List the templates, or every version of one."""
    with open_existing() as outbox, naming_flags(**_FLAGS):
        found = outbox.templates(name)
    if name is not None and not found:
        raise no_such_template(name)
    if as_json:
        print_json_array(each.to_dict() for each in found)
    elif found:
        headings = ["name", "language", "version", "state", "stored", "subject"]
        print_table(headings, map(_row, found), whole=5)
    else:
        say("There are no templates. `postroom template push DIR` stores some.")


def _row(each: Template) -> list[str]:
    variant = [each.name, each.language or "", str(each.version)]
    return [*variant, _state(each), format_time(each.created_at), each.subject or ""]


@template.command()
@click.argument("name")
@language_option
@_version_option
@_part_option
@json_option
@only_printing()
def show(
    name: str, language: str | None, version: int | None, part: str | None, as_json: bool
) -> None:
    """Show a template's source."""
    with open_existing() as outbox, naming_flags(**_FLAGS):
        if (found := outbox.get_template(name, language, version)) is None:
            raise no_such_template(name, language, version)
    facts = {
        "name": variant_label(found.name, found.language),
        "id": found.id,
        "version": f"{found.version}, {_state(found)}",
        "stored": format_time(found.created_at),
        "from": found.sender,
        "reply to": ", ".join(found.reply_to),
        "defaults": ", ".join(f"{name}={value}" for name, value in found.defaults.items()),
    }
    _print_parts(found.to_dict(), facts, part, as_json)


@template.command()
@click.argument("name")
@variable_options
@language_option
@_version_option
@_part_option
@json_option
@only_printing()
def render(
    name: str,
    var: Sequence[str],
    variables: str | None,
    language: str | None,
    version: int | None,
    part: str | None,
    as_json: bool,
) -> None:
    """Show what a mail would get from a template. Nothing is recorded."""
    values = parse_variables(var, variables)
    with open_existing() as outbox, naming_flags(**_FLAGS):
        rendered = outbox.render_template(name, values, language, version)
    _print_parts(rendered.to_dict(), {}, part, as_json)


def _print_parts(
    fields: Mapping[str, Any], facts: Mapping[str, str | None], only: str | None, as_json: bool
) -> None:
    if as_json:
        print_json(fields if only is None else {only: fields[only]})
    elif only is None:
        print_facts({**facts, "subject": fields["subject"]})
        for part in ("text", "html"):
            if fields[part] is not None:
                print_text(f"\n--- {part} ---\n{fields[part]}")
    elif fields[only] is None:
        raise NotFound(f"the template has no {only}")
    else:
        print_text(fields[only])


@template.command()
@click.argument("name")
@language_option
@click.option("--version", type=int, metavar="N", help="Default: the newest.")
@json_option
def publish(name: str, language: str | None, version: int | None, as_json: bool) -> None:
    """Have new mail use a draft, or go back to an earlier version."""
    with open_existing() as outbox, naming_flags(**_FLAGS):
        current = outbox.publish_template(name, language, version)
    label = variant_label(current.name, current.language)
    said = f"New mail uses version {current.version} of {label}."
    print_result(as_json, current.to_dict(), said)


@template.command()
@click.argument("name")
@click.option("--language", metavar="TAG", help="Remove this language alone.")
@json_option
def remove(name: str, language: str | None, as_json: bool) -> None:
    """Remove a template, with all its versions. Recorded mail does not change."""
    with open_existing() as outbox, naming_flags(**_FLAGS):
        name, language = parse_name(name), parse_language(language)
        outbox.remove_template(name, language)
    removed = {"name": name, "language": language, "removed": True}
    print_result(as_json, removed, f"Removed {variant_label(name, language)}.")
