"""Lists the public interface by lines. For a release, run this into tests/samples/interface_VERSION.txt, and delete
the names and arguments that its manual does not show.

A line is an attribute (`tw.Array.shape`) or a call (`tw.add(a, b)`). A command is written as a call too, with its
flags as keywords: `tilewright.check(ops=None, /, *, device=None)`. A short flag or a `--no-` form has its own line.
"""

import importlib
import inspect
import re
import typing
from inspect import Parameter, Signature

import typer

from tilewright.cli.commands import build_app

_MODULES = ("tw", "tw.nn", "tw.optim", "tw.hf", "tw.reference", "tw.tcnn")
# Their constructors take private objects, so a program only ever receives one.
_RECEIVED = ("tw.Array", "tw.Model", "tw.Reply")


def current() -> dict[str, Signature | None]:
    found = {}
    for prefix in _MODULES:
        module = importlib.import_module(prefix.replace("tw", "tilewright", 1))
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{prefix}.{name}"] = None if f"{prefix}.{name}" in _RECEIVED else _signature(value)
            if inspect.isclass(value):
                found |= {f"{prefix}.{name}.{member}": signature for member, signature in _members(value)}
    return found | dict(_commands())


def _is_ours(value):
    return value.__module__.startswith("tilewright")


def _signature(value):
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return None
    parameters = [each for given in inspect.signature(value).parameters.values() for each in _unpacked(given)]
    return Signature([_plain(each) for each in parameters if each.name != "self"])


def _unpacked(parameter):
    """`**options: Unpack[Options]` stands for a keyword for each of its keys."""
    if typing.get_origin(parameter.annotation) is not typing.Unpack:
        return [parameter]
    (options,) = typing.get_args(parameter.annotation)
    return [Parameter(name, Parameter.KEYWORD_ONLY, default=...) for name in options.__annotations__]


def _plain(parameter):
    """A default that is no literal, such as a dataclass's factory, is listed as Ellipsis."""
    is_literal = isinstance(parameter.default, int | float | str | tuple | None) or parameter.default is Parameter.empty
    return parameter.replace(annotation=Parameter.empty, default=parameter.default if is_literal else ...)


def _members(cls):
    """What our classes define, annotate or assign to `self`. What they inherit from torch is torch's to keep."""
    names = set()
    for base in filter(_is_ours, cls.__mro__):
        names |= {*vars(base), *inspect.get_annotations(base)}
        for targets in re.findall(r"^ +(self\.[\w., ]+?)(?::.*?)? = ", inspect.getsource(base), re.MULTILINE):
            names |= set(re.findall(r"self\.(\w+)", targets))
    protocols = {"__array__", "__call__", "__enter__", "__float__", "__getitem__", "__iter__", "__len__", "__next__"}
    for name in sorted(names):
        if not name.startswith("_") or name in protocols:
            yield name, _signature(getattr(cls, name, None))


def _commands():
    for name, command in typer.main.get_command(build_app()).commands.items():
        parameters = []
        for each in command.params:
            default = Parameter.empty if each.required else each.default
            if each.param_type_name == "argument":
                parameters.append(Parameter(each.name, Parameter.POSITIONAL_ONLY, default=default))
                continue
            flag, *others = each.opts + each.secondary_opts
            parameters.append(Parameter(flag.lstrip("-").replace("-", "_"), Parameter.KEYWORD_ONLY, default=default))
            yield from ((f"tilewright.{name} {other}", None) for other in others)
        yield f"tilewright.{name}", Signature(sorted(parameters, key=lambda parameter: parameter.kind))


if __name__ == "__main__":
    for name, signature in current().items():
        print(f"{name}{signature or ''}")
