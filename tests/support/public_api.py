"""The public API as JSON, and the changes between two such descriptions that would break a program."""

import dataclasses
import importlib
import inspect
import typing
from enum import Enum

import typer

import langgraph_compat
from langgraph_compat import Sessions, SQLSaver, summarize
from langgraph_compat.cli import app

MODULES = ["langgraph_compat", *(f"langgraph_compat.{name}" for name in ("errors", "postgres", "sqlite"))]
PROTOCOLS = ("__enter__", "__exit__", "__aenter__", "__aexit__")


def _is_ours(cls):
    return inspect.isclass(cls) and cls.__module__.startswith("langgraph_compat")


def _parameters(function):
    found = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            # The drop-in classes pass `**options` on to `SQLSaver`.
            named = {one.name for one in found}
            options = inspect.signature(SQLSaver).parameters.values()
            found += [one for one in options if one.kind is one.KEYWORD_ONLY and one.name not in named]
        elif parameter.name != "self":
            found.append(parameter)
    return found


def _call(name, function):
    yield name, {"coroutine": inspect.iscoroutinefunction(function)}
    for position, parameter in enumerate(_parameters(function)):
        facts = {"required": True} if parameter.default is parameter.empty else {"default": repr(parameter.default)}
        if parameter.kind is not parameter.KEYWORD_ONLY:
            facts["position"] = position
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            facts["keyword"] = True
        yield f"{name} takes {parameter.name}", facts


def _resolved(annotation, owner):
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if not isinstance(annotation, str):
        return annotation
    public = {name: getattr(langgraph_compat, name) for name in langgraph_compat.__all__}
    try:
        return eval(annotation, public | vars(inspect.getmodule(owner)))
    except NameError:  # imported for type checkers only; fields that this hides are reported as removed
        return None


def _fields(path, annotation, owner):
    """Result types go by the call that returns them, since their own names and modules are not public."""
    annotation = _resolved(annotation, owner)
    for argument in typing.get_args(annotation):
        yield from _fields(path, argument, owner)
    is_tuple = hasattr(annotation, "_fields")
    if not _is_ours(annotation) or not (is_tuple or dataclasses.is_dataclass(annotation)):
        return
    declared = inspect.get_annotations(annotation)
    names = annotation._fields if is_tuple else [field.name for field in dataclasses.fields(annotation)]
    for position, name in enumerate(names):
        if not name.startswith("_"):
            yield f"{path}.{name}", {"position": position} if is_tuple else {}
            yield from _fields(f"{path}.{name}", declared.get(name), annotation)
    for name, _ in inspect.getmembers(annotation, lambda member: isinstance(member, property)):
        if not name.startswith("_"):
            yield f"{path}.{name}", {}


def _function(name, function):
    yield from _call(name, function)
    function = inspect.unwrap(function)
    yield from _fields(f"{name}()", inspect.signature(function).return_annotation, function)


def _class(name, cls, public):
    bases = [base.__name__ for base in cls.__mro__[1:-1] if base in public or not _is_ours(base)]
    if issubclass(cls, Exception):
        yield name, {"bases": bases}
        return
    yield from _call(name, cls)
    yield name, {"bases": bases}
    yield from _fields(name, cls, cls)
    for member, value in inspect.getmembers(cls):
        if member.startswith("_") and member not in PROTOCOLS:
            continue
        if inspect.isroutine(value) and member not in PROTOCOLS:
            yield from _function(f"{name}.{member}", value)
        else:
            yield f"{name}.{member}", {}


def _exports():
    exported = {}
    for module in map(importlib.import_module, MODULES):
        prefix = f"{module.__name__}.".removeprefix("langgraph_compat.")
        exported |= {prefix + name: getattr(module, name) for name in module.__all__}
    for name, value in exported.items():
        if inspect.isclass(value):
            yield from _class(name, value, list(exported.values()))
        elif inspect.isroutine(value):
            yield from _function(name, value)
        else:
            yield name, {}


def _dict_results():
    """Annotations do not give these results' keys, so the calls are made."""
    with SQLSaver(":memory:") as saver:
        sessions = Sessions(saver)
        sessions.save("session", {"messages": [{"role": "user", "content": "hi"}]})
        results = {
            "Sessions.get_metadata": sessions.get_metadata("session"),
            "Sessions.list": sessions.list()[0],
            "summarize": summarize(saver, "session"),
        }
    for name, result in results.items():
        yield from ((f"{name}()[{key}]", {}) for key in result)


def _choices(hint):
    if inspect.isclass(hint) and issubclass(hint, Enum):
        return [member.value for member in hint]
    if typing.get_origin(hint) is typing.Literal:
        return list(typing.get_args(hint))
    return [choice for part in typing.get_args(hint) for choice in _choices(part)]


def _command(name, command):
    yield name, {}
    hints = typing.get_type_hints(command.callback)
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for parameter in command.params:
        default = getattr(parameter.default, "value", parameter.default)
        facts = {"required": True} if parameter.required else {"default": repr(default)}
        if parameter.multiple or parameter.nargs == -1:
            facts["repeats"] = True
        if choices := _choices(hints[parameter.name]):
            facts["choices"] = choices
        if parameter.envvar:
            facts["variable"] = parameter.envvar
        if parameter in arguments:
            yield f"{name} takes argument {arguments.index(parameter) + 1}", facts
        else:
            for spelling in parameter.opts + parameter.secondary_opts:
                yield f"{name} takes {spelling}", facts | {"flag": bool(parameter.is_flag)}


def _commands():
    group = typer.main.get_command(app)
    yield from _command("langgraph-compat", group)
    for name, command in group.commands.items():
        yield from _command(f"langgraph-compat {name}", command)


def describe():
    """The facts that a caller can rely on, by the name, argument, field or flag that they are about."""
    described = {}
    for name, facts in [*_exports(), *_dict_results(), *_commands()]:
        described.setdefault(name, {}).update(facts)
    return described


def breaks(released, current):
    """What `current` removes from `released` or changes in it. Additions are no break unless they are required."""
    found = []
    for name, facts in released.items():
        if name not in current:
            found.append(f"{name}: removed")
            continue
        for fact, before in facts.items():
            now = current[name].get(fact)
            if fact == "required" or (fact == "choices" and now is None):
                continue
            if not (set(before) <= set(now or ()) if isinstance(before, list) else now == before):
                found.append(f"{name}: {fact} was {before} and is {now}")
    for name, facts in current.items():
        if facts.get("required") and name not in released and name.partition(" takes ")[0] in released:
            found.append(f"{name}: new and required")
    return found
