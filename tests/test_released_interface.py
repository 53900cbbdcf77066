"""A program that follows a release's manual keeps working. Each listing under samples/ holds what that manual shows."""

import re
from inspect import Parameter, signature
from pathlib import Path

import interface
import pytest

_LISTINGS = sorted((Path(__file__).parent / "samples").glob("interface_*.txt"))
# Arguments that were changed on purpose. CHANGELOG.md has the upgrade step.
_SAMPLING = {"max_tokens", "temperature", "top_k", "top_p", "min_p"}
_CHANGED = {"tw.nn.MoE": {"renormalize"}, "tilewright.generate": _SAMPLING, "tilewright.chat": _SAMPLING}
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
# These take the same arguments, and their defaults are now the checkpoint's.
_NEW_DEFAULTS = ("tw.Model.generate", "tw.Model.generate_batch", "tw.Model.stream")


def _parsed(arguments):
    return signature(eval(f"lambda {arguments}: None", {}))


def _breaks(old, new):
    """The parameters on whose account some call that fits `old` would fail, or mean something else, under `new`."""
    places = [each for each in new.parameters.values() if each.kind in _POSITIONAL]
    kept = set()
    for place, was in enumerate(old.parameters.values()):
        if was.kind in _VARIADIC:
            now = next((each for each in new.parameters.values() if each.kind == was.kind), None)
        elif was.kind in _POSITIONAL:
            now = places[place] if place < len(places) else None
        else:
            now = new.parameters.get(was.name)
        by_name = was.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        if (
            now is None
            or (by_name and (now.name != was.name or now.kind == Parameter.POSITIONAL_ONLY))
            or (was.default is not Parameter.empty and now.default != was.default)
        ):
            yield was.name
        else:
            kept.add(now.name)
    for now in new.parameters.values():
        if now.name not in kept and now.default is Parameter.empty and now.kind not in _VARIADIC:
            yield now.name


def test_every_released_name_takes_the_arguments_that_it_took():
    assert _LISTINGS
    current, problems = interface.current(), []
    for line in (line for listing in _LISTINGS for line in listing.read_text().splitlines()):
        name, is_call, arguments = line.removesuffix(")").partition("(")
        if name in _NEW_DEFAULTS:
            arguments = re.sub(r"(?<!batch_size)=[^,]+", "=...", arguments)
        if name not in current:
            problems.append(f"{name} is gone")
        elif is_call and (
            current[name] is None or set(_breaks(_parsed(arguments), current[name])) - _CHANGED.get(name, set())
        ):
            problems.append(f"{line} is now {name}{current[name] or ''}")
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        ("a, b=1, d=3, *, c=2, e=4", set()),
        ("a=0, b=1, c=2", set()),
        ("a, *, b=1, c=2", {"b"}),
        ("a, d=3, b=1, *, c=2", {"b"}),
        ("a, b=1, *, c=3", {"c"}),
        ("a, b=1, *, c=2, d", {"d"}),
        ("a, /, b=1", {"a", "c"}),
    ],
)
def test_only_a_change_that_breaks_a_call_is_refused(new, broken):
    assert set(_breaks(_parsed("a, b=1, *, c=2"), _parsed(new))) == broken
