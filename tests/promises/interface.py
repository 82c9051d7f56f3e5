"""Describes the interface of whichever trl-ext is imported, as plain data that can be recorded and compared."""

import argparse
import dataclasses
import enum
import inspect
import runpy
import sys
from pkgutil import resolve_name
from unittest import mock

import yaml
from transformers import PreTrainedConfig
from trl import TrlParser

REQUIRED = "<required>"


def plain(value):
    """A value as JSON would return it."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return value if isinstance(value, str | int | float | None) else f"<{type(value).__name__}>"


def is_config(path):
    return dataclasses.is_dataclass(resolve_name(path))


def fields(path):
    """A config's fields and their defaults, the inherited ones too."""
    defaults = {}
    for field in dataclasses.fields(resolve_name(path)):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if field.init:
            defaults[field.name] = REQUIRED if default is dataclasses.MISSING else plain(default)
    if issubclass(resolve_name(path), PreTrainedConfig):
        defaults.pop("transformers_version", None)
    return defaults


def arguments(path):
    """The names that can be passed by position, in order, and every default. `*` and `**` stand for the catch-alls."""
    positional, defaults = [], {}
    for name, argument in inspect.signature(resolve_name(path)).parameters.items():
        if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            defaults["*" if argument.kind is argument.VAR_POSITIONAL else "**"] = None
            continue
        if argument.kind is not argument.KEYWORD_ONLY:
            positional.append(name)
        defaults[name] = REQUIRED if argument.default is argument.empty else plain(argument.default)
    return {"positional": positional, "defaults": defaults}


def run_example(checkout, script, *flags):
    """`python examples/SCRIPT.py FLAGS`, in this process."""
    path = checkout / "examples" / f"{script}.py"
    with mock.patch.multiple(sys, argv=[str(path), *map(str, flags)], path=[str(path.parent), *sys.path]):
        runpy.run_path(str(path))["main"]()


class _Stop(BaseException):
    """Ends a script once it has shown what we came for."""


def _run_until_stopped(checkout, script, *flags):
    try:
        run_example(checkout, script, *flags)
    except _Stop as stop:
        return stop.args[0]
    raise AssertionError(f"examples/{script}.py never parsed its flags")


def flags(checkout, script):
    """Each flag's spellings, default, choices and number of values. Positional arguments are named `#0`, `#1`, ..."""

    parse = argparse.ArgumentParser.parse_known_args

    def stop(parser, *args, **kwargs):
        if parser.add_help:  # a parser without help only picks out a flag or two beforehand
            raise _Stop(parser)
        return parse(parser, *args, **kwargs)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
        actions = _run_until_stopped(checkout, script)._actions
    positional = [action for action in actions if not action.option_strings]
    described = {}
    for action in actions:
        name, *aliases = action.option_strings or [f"#{positional.index(action)}"]
        described[name] = {"default": REQUIRED if action.required else plain(action.default)}
        optional = {"aliases": aliases, "nargs": action.nargs, "choices": plain(list(action.choices or ()))}
        described[name] |= {key: value for key, value in optional.items() if value not in (None, [])}
    return described


def parsed_recipe(checkout, script, recipe):
    """Every setting that the script holds once it has read the recipe."""
    parse = TrlParser.parse_args_into_dataclasses

    def parse_and_stop(*args, **kwargs):
        raise _Stop(parse(*args, **kwargs))

    known, given = flags(checkout, script), yaml.safe_load(recipe.read_bytes())
    extra = ["--use_cpu"] if "--use_cpu" in known else []  # or a GPU recipe's bf16 is refused
    for name in ("model_name_or_path", "dataset_name"):
        is_needed = name == "dataset_name" or known.get(f"--{name}", {}).get("default") == REQUIRED
        if f"--{name}" in known and is_needed and name not in given:
            extra += [f"--{name}", "left-to-the-user.jsonl"]
    with mock.patch.object(TrlParser, "parse_args_into_dataclasses", parse_and_stop):
        groups = _run_until_stopped(checkout, script, "--config", recipe, *extra)
    groups = filter(dataclasses.is_dataclass, groups)
    return {name: plain(value) for group in groups for name, value in vars(group).items()}
