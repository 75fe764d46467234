"""The manual's commands and programs run, with the small model in place of the default."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from lookup_cli.llama.settings import DEFAULT_REPO
from tests.rig.basics import REPO, ROOT
from tests.rig.kernel_rig import needs_kernels
from tests.rig.servers import Server


@pytest.fixture(autouse=True)
def beside_the_samples(in_empty_folder, samples):
    Path("data").symlink_to(samples)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readmes_commands(lookup, monkeypatch):
    monkeypatch.setattr("lookup_cli.cli.options.common.DEFAULT_REPO", REPO)
    Path("stdin").write_text("Hello\n")
    script = (
        "".join(blocks("README.md", "sh") + blocks("docs/generating.md", "sh")[1:])
        .replace("\\\n", " ")
        .replace(DEFAULT_REPO, REPO)
        .replace("$MODEL", REPO)
        .replace("$CHATS", "data/log.jsonl")
    )
    lines = [
        shlex.split(line.partition(" > ")[0], comments=True)[1:]  # The output stays on stdout.
        for line in script.splitlines()
        if line.startswith("lookup ") and not line.startswith("lookup serve")
    ]
    assert len(lines) >= 6
    with open("stdin") as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        for line in lines:
            outcome = lookup(
                *line, *["-n", 8] * (line[0] in ("generate", "bench") and "-j" not in line)
            )
            printed = Path(line[line.index("-o") + 1]).read_text() if "-o" in line else outcome.out
            assert (outcome.status, bool(printed)) == (0, True), (line, outcome.err)


def test_the_readmes_server_and_client():
    page = (ROOT / "README.md").read_text().replace("$MODEL", REPO)
    flags = shlex.split(re.search("lookup serve (.*)", page)[1], comments=True)
    path, body = re.search(r"curl localhost:8080(\S+) -d '(.*)'", page).groups()
    with Server(*flags, "-n", 8) as server:
        assert server.http.post(path, content=body).json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize("program", blocks("docs/api.md", "python"), ids=["session", "adapter"])
def test_the_api_examples(program, capsys):
    exec(program, {})
    assert capsys.readouterr().out.strip()


def test_the_command_reference_is_current():
    page = subprocess.check_output(
        [sys.executable, ROOT / "scripts/command_reference.py"], text=True
    )
    assert page == (ROOT / "docs/commands.md").read_text(), "run `make docs`"


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings}

    links = [
        (page.parent / path if path else page, anchor)
        for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text())
    ]
    broken = [(it, at) for it, at in links if not it.exists() or (at and at not in anchors(it))]
    assert len(links) > 20 and broken == []


def test_every_benchmark_imports():
    names = ", ".join(f"benchmarks.{path.stem}" for path in (ROOT / "benchmarks").glob("*.py"))
    subprocess.run([sys.executable, "-c", f"import {names}"], cwd=ROOT, check=True)


@needs_kernels
def test_the_kernels_benchmarks_can_still_look_inside_a_model(model_path):
    side = json.dumps([str(model_path), None, 256, {}])
    command = [sys.executable, "-m", "benchmarks.kernel_side", side]
    facts = json.loads(subprocess.check_output(command, cwd=ROOT, input=b'["facts"]'))
    assert 0.9 < facts["held"] < 1.5
