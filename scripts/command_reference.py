"""Print docs/commands.md, from each command's help."""

import os
import subprocess
import sys

from lookup_cli.cli.main import make_app


def main() -> None:
    print("# Commands\n\nThis page is each command's `--help`. `make docs` writes it.")
    for command in make_app().registered_commands:
        name = command.callback.__name__
        result = subprocess.run(
            [sys.executable, "-m", "lookup_cli", name, "--help"],
            env={**os.environ, "COLUMNS": "102"},
            capture_output=True,
            text=True,
            check=True,
        )
        print(f"\n## {name}\n\n```text\n{result.stdout}```")


if __name__ == "__main__":
    main()
