"""Record a real chat in a pseudo-terminal, and draw the screen as docs/chat.svg."""

import html
import itertools
import os
import sys
from pathlib import Path

import pexpect
import pyte

COMMAND = "generate -hf HuggingFaceTB/SmolLM2-360M-Instruct --temp 0 -co on"
TURNS = [
    (
        "Write a Python function that returns the total price of a list "
        "of (price, quantity) pairs. Code only."
    ),
    "Write the same code again, with the function renamed to order_total. Code only.",
]
COLUMNS, ROWS = 104, 100
CELL_WIDTH, CELL_HEIGHT, MARGIN = 8.4, 18, 14
PROMPT_IS_UP = "\x1b[?2004h"
COLOURS = {"default": "#d8dee9", "cyan": "#5fd7d7", "green": "#8fd67f", "brightblack": "#8a93a3"}


def record() -> pyte.Screen:
    environment = {**os.environ, "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "NO_COLOR": ""}
    arguments = ["-m", "lookup_cli", *COMMAND.split()]
    chat = pexpect.spawn(
        sys.executable,
        arguments,
        env=environment,
        encoding="utf-8",
        timeout=600,
        dimensions=(ROWS, COLUMNS),
    )
    shown = f"$ lookup {COMMAND}\r\n"
    for turn in [*TURNS, None]:
        chat.expect_exact(PROMPT_IS_UP)
        shown += chat.before
        chat.send(f"{turn}\r" if turn else "\x04")
    chat.expect(pexpect.EOF)
    screen = pyte.Screen(COLUMNS, ROWS)
    pyte.Stream(screen).feed(shown.replace("\x1b[2m", "\x1b[90m"))  # pyte has no dim text.
    return screen


def draw(screen: pyte.Screen) -> str:
    lines = []
    for row in range(screen.cursor.y - 1):
        cells = [screen.buffer[row][column] for column in range(len(screen.display[row].rstrip()))]
        spans = ""
        for colour, run in itertools.groupby(cells, lambda cell: cell.fg):
            text = html.escape("".join(cell.data for cell in run))
            spans += f'<tspan fill="{COLOURS.get(colour, "#d7a7ff")}">{text}</tspan>'
        y = round(MARGIN + CELL_HEIGHT * (row + 0.7))
        lines.append(f'<text x="{MARGIN}" y="{y}" xml:space="preserve">{spans}</text>')
    width, height = COLUMNS * CELL_WIDTH + 2 * MARGIN, len(lines) * CELL_HEIGHT + 2 * MARGIN
    size = f'width="{width:.0f}" height="{height}"'
    top = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="14">'
    return "\n".join([top, f'<rect {size} rx="8" fill="#1e222a"/>', *lines, "</svg>\n"])


if __name__ == "__main__":
    Path("docs/chat.svg").write_text(draw(record()), encoding="utf-8")
