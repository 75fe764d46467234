"""Print docs/commands.md, from each command's help. An option of several commands stands once."""

from collections import defaultdict
from typing import Any

import typer

from lookup_cli.cli.main import make_app

Record = tuple[str, str]


def print_block(context: Any, sections: dict[str, list[Record]], command: Any = None) -> None:
    formatter = context.formatter_class(width=100)
    if command:
        command.format_usage(context, formatter)
        command.format_help_text(context, formatter)
    for title, records in sections.items():
        with formatter.section(title):
            formatter.write_dl(records)
    print(f"\n```text\n{formatter.getvalue()}```")


def main() -> None:
    commands: dict[str, Any] = typer.main.get_group(make_app()).commands
    contexts = {
        name: typer.Context(it, info_name=f"lookup {name}") for name, it in commands.items()
    }
    users: dict[tuple[str, Record], list[str]] = defaultdict(list)
    for name, command in commands.items():
        for _, section, record in command.help_records(contexts[name]):
            users[section, record].append(name)
    own: dict[str, dict[str, list[Record]]] = defaultdict(lambda: defaultdict(list))
    shared: dict[str, dict[str, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for (section, record), names in users.items():
        if len(names) == 1:
            own[names[0]][section].append(record)
        else:
            whose = "all commands" if len(names) == len(commands) else ", ".join(names)
            shared[section][f"For {whose}"].append(record)
    print("# Commands\n\n`make docs` writes this page from each command's `--help`.")
    for name, command in commands.items():
        print(f"\n## {name}")
        print_block(contexts[name], own[name], command)
        has = {it for (it, _), names in users.items() if name in names and len(names) > 1}
        links = (f"[{it}](#{it.lower().replace(' ', '-')})" for it in shared if it in has)
        print(f"\nShared: {', '.join(links)}.")
    print("\n## Shared options")
    for section, groups in shared.items():
        print(f"\n### {section}")
        print_block(contexts["generate"], groups)


if __name__ == "__main__":
    main()
