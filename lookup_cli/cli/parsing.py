"""The flags that follow from declared settings."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any, get_args, get_origin

from typer import Context, Option

from cache_formats.support.errors import UsageError
from lookup_cli.base.settings import Setting, Settings, declared

# Keys of a context's `meta`: its CommandLine, and a function to call in place of its command.
LINE, RECEIVER = "lookup.line", "lookup.receiver"
_METAVARS = {int: "N", float: "X", str: "TEXT", Path: "FILE", list[Path]: "FILE"}


class Only(frozenset[str]):
    """In `Annotated[Group, Only({...})]`, the settings or panels that a command takes."""


class Without(frozenset[str]):
    """Likewise, those that it does not take."""


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give typer a flag for each declared setting, and gather the values into their groups again.

    A parameter is a `setting`, a class of Settings, one of typer's arguments, `line` or `modelled`.
    """
    parameters = [_keyword("context", Context)]
    settings: dict[str, Setting] = {}
    groups: dict[str, tuple[type[Settings], list[str]]] = {}
    signature = inspect.signature(command).parameters
    for name, parameter in signature.items():
        group, *choice = get_args(parameter.annotation) or [parameter.annotation]
        if isinstance(field := parameter.default, dataclasses.Field):
            settings[name] = declared(field, parameter.annotation)
            parameters.append(_flag(name, settings[name], field.default, ""))
        elif isinstance(group, type) and issubclass(group, Settings):
            chosen = dict(_chosen(group, *choice))
            settings, groups[name] = settings | chosen, (group, list(chosen))
            parameters += [_flag(n, it, getattr(group, n), group.PANEL) for n, it in chosen.items()]
        elif name not in ("line", "modelled"):
            parameters.append(parameter)

    @functools.wraps(command)
    def gathered(context: Any, **values: Any) -> None:
        for name, entry in settings.items():
            if values[name] is not None:
                values[name] = _converted(entry, values[name])
                values[name] = (
                    entry.checked(name, values[name]) if name in signature else values[name]
                )
        for name, (group, members) in groups.items():
            given = {member: values.pop(member) for member in members}
            values[name] = group(**{key: it for key, it in given.items() if it is not None})
        values |= {"modelled": context.obj} if "modelled" in signature else {}
        values |= {"line": context.meta[LINE]} if "line" in signature else {}
        with contextlib.suppress(BrokenPipeError):  # The reader has all that it wants.
            context.meta.get(RECEIVER, command)(**values)

    gathered.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathered


def _chosen(
    group: type[Settings], choice: frozenset[str] = Without()
) -> Iterator[tuple[str, Setting]]:
    for name, entry in group.settings().items():
        if bool(choice & {name, entry.panel}) == isinstance(choice, Only):
            yield name, entry


def _flag(name: str, entry: Setting, default: object, panel: str) -> inspect.Parameter:
    kind, text, usual = entry.kind, entry.help, entry.usual
    if get_origin(kind) is tuple and entry.bounds:
        kind, usual, entry = str, ",".join(map(str, usual)), entry._replace(metavar="LIST")
    elif get_origin(kind) is tuple:
        kind, default, text = GenericAlias(list, get_args(kind)[0]), None, f"{text} Repeatable."
        usual = " ".join(ascii(it)[1:-1] for it in usual) if isinstance(usual, tuple) else usual
    metavar = entry.metavar or "|".join(entry.choices) or _METAVARS.get(kind)
    text += f" [default: {usual}]" if usual is not None and usual is not False else ""
    option = Option(
        *entry.flags.split(),
        help=text.strip(),
        metavar=metavar,
        rich_help_panel=entry.panel or panel,
    )
    return _keyword(name, Annotated[kind | None, option], default)


def _keyword(name: str, annotation: object, default: object = ...) -> inspect.Parameter:
    default = inspect.Parameter.empty if default is ... else default
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


def _converted(entry: Setting, value: Any) -> Any:
    """One number stands for all four of a list."""
    if get_origin(entry.kind) is not tuple or not entry.bounds:
        return tuple(value) if isinstance(value, list) else value
    try:
        numbers = tuple(int(part) for part in value.split(","))
    except ValueError:
        raise UsageError(f"{entry.flag}: {value!r} is not a list of whole numbers") from None
    return numbers * 4 if len(numbers) == 1 else numbers
