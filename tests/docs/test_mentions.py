"""What the pages mention is there: links, files, names, signatures, commands and their flags."""

import functools
import inspect
import re
import shlex
from unittest import mock

import manual
import pytest
import typer
from manual import ROOT

import tilewright as tw
from tilewright import bench
from tilewright.cli.commands import build_app
from tilewright.ops._common import catalog

each_page = pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)


def lines_of(page, *kinds):
    return [line for block in manual.blocks(page) if block.kind in kinds for line in block.text.splitlines()]


def added_files(page):
    return re.findall(r"^(?:#|//) (src/\S+)$", page.read_text(), re.MULTILINE)


def look_up(name):
    return functools.reduce(getattr, name.split(".")[1:], tw)


def parameters(function):
    """Each name, with whether it is keyword-only, and its default."""
    return {name: (each.kind, each.default) for name, each in inspect.signature(function).parameters.items()}


def stated_and_actual(signature):
    name, listed = re.fullmatch(r"(?:tw\.)?([\w.]+)\((.*)\)", " ".join(signature.split())).groups()
    return parameters(eval(f"lambda {listed}: None")), parameters(look_up(f"tw.{name}"))


@each_page
def test_links_resolve(page):
    for link in manual.links(page):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in manual.anchors(target)), link


def test_the_readme_lists_every_page():
    listed = {(ROOT / link.partition("#")[0]).name for link in manual.links(manual.PAGES[0])}
    assert {page.name for page in manual.PAGES[1:]} <= listed


@each_page
def test_source_files_exist(page):
    """A path may leave out its first folders."""
    folders = ("src", "tests", "examples", "scripts", "tools")
    files = [str(path) for folder in folders for path in (ROOT / folder).rglob("*")] + added_files(page)
    words = " ".join(manual.spans(page) + lines_of(page, "sh")).split()
    named = [word for word in words if re.fullmatch(r"[\w/]+\.(py|wgsl|slang)|scripts/[\w.-]+", word)]
    assert [name for name in named if not any(f"/{file}".endswith(f"/{name}") for file in files)] == []


@each_page
def test_names_exist(page):
    added = {path.split("/")[-2] for path in added_files(page)}
    for name in re.findall(r"\btw(?:\.\w+)+", " ".join(manual.spans(page))):
        # An instance's attribute cannot be seen on its class.
        owner = name.rpartition(".")[0]
        if name.split(".")[-1] not in added and not inspect.isclass(look_up(owner)):
            look_up(name)


@each_page
def test_signatures_are_the_codes(page):
    text = "\n".join(line.partition("#")[0] for line in lines_of(page, "python signature"))
    for signature in re.split(r"\n(?=\S)", text) if text else ():
        stated, actual = stated_and_actual(signature)
        assert list(stated.items()) == list(actual.items())
    # In running text, a star shows that it is a signature. That may leave out options.
    for span in manual.spans(page):
        if re.fullmatch(r"[\w.]+\(.*\*, .*\)", span):
            stated, actual = stated_and_actual(span)
            assert {name: actual.get(name) for name in stated} == stated, span


@each_page
def test_commands_parse(page):
    """Square brackets mark what is optional, and capitals stand for values."""
    spans = [f"tilewright {span}" if span.startswith("bench ") else span for span in manual.spans(page)]
    commands = typer.main.get_command(build_app()).commands
    for line in spans + lines_of(page, "sh", "text"):
        if found := re.search(r"(?:^|[ /])tilewright (\w.*)", line):
            name, *words = shlex.split(re.sub(r"[][]|\.\.\.", "", found[1]), comments=True)
            parser = commands[name].make_parser(typer.Context(commands[name]))
            values, extra, _ = parser.parse_args(words)
            assert not extra, line
            ops = [op for op in values.get("ops") or () if op != "OP"]
            if ops and not added_files(page):
                require_known(name, ops, values.get("match", ""))


def require_known(command, ops, match):
    if command == "check":
        catalog.require_known(ops, [case.op for case in catalog.cases()])
    else:
        with mock.patch.object(bench, "measure_limits"):
            bench.Bench(ops, "cpu", match="" if match.isupper() else match)
