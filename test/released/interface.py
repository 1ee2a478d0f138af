"""The public interface as plain data, by public name, so that it does not matter where a class is defined.

`python test/released/interface.py` adds the names that fixtures/interface.txt lacks. Run it for a release.
"""

import dataclasses
import enum
import importlib
import inspect
import json
import sys
import types
from pathlib import Path

import griffe

HERE = Path(__file__).resolve().parent
STORED = HERE / "fixtures/interface.txt"
PACKAGES = ("dataloader2", "datapipes", "reading_service")
PROTOCOLS = {
    "__call__",
    "__enter__",
    "__exit__",
    "__getitem__",
    "__getitems__",
    "__iter__",
    "__len__",
    "__next__",
}
KINDS = {
    inspect.Parameter.POSITIONAL_ONLY: griffe.ParameterKind.positional_only,
    inspect.Parameter.POSITIONAL_OR_KEYWORD: griffe.ParameterKind.positional_or_keyword,
    inspect.Parameter.VAR_POSITIONAL: griffe.ParameterKind.var_positional,
    inspect.Parameter.KEYWORD_ONLY: griffe.ParameterKind.keyword_only,
    inspect.Parameter.VAR_KEYWORD: griffe.ParameterKind.var_keyword,
}
# How a stored argument shows its kind: "/x" is only positional and ":x" only a keyword.
MARKS = dict(zip(KINDS, ("/", "", "*", ":", "**")))


def _ours(value):
    return getattr(value, "__module__", "").partition(".")[0] in PACKAGES


def _is_class(value):
    return inspect.isclass(value) and not isinstance(value, types.GenericAlias)  # Python 3.10 says it is


def _value(value):
    """A default or a constant, without the names of modules and of private helpers."""
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | int | float | str | bytes | tuple):
        return repr(value)
    if _is_class(value) or (inspect.isfunction(value) and not _ours(value)):
        return value.__name__
    return "<object>"


def _function(function, bound):
    arguments = []
    for each in list(inspect.signature(function).parameters.values())[bound:]:
        variadic = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        name = MARKS[each.kind] + (each.kind.name.lower()[4:] if variadic else each.name)
        arguments.append(name if each.default is each.empty else f"{name}={_value(each.default)}")
    return {"arguments": arguments}


def _members(cls):
    found = {}
    for base in filter(_ours, cls.__mro__):
        fields = [each.name for each in dataclasses.fields(base)] if dataclasses.is_dataclass(base) else []
        for name in [*vars(base), *fields]:
            if not name.startswith("_") or name in PROTOCOLS:
                member = inspect.getattr_static(cls, name, None)
                function = getattr(member, "__func__", member)
                bound = not isinstance(member, staticmethod)
                found[name] = _function(function, bound) if inspect.isfunction(function) else {}
    for constructor in (cls.__init__, cls.__new__):
        if inspect.isfunction(constructor) and _ours(constructor):
            found["__init__"] = _function(constructor, True)
    return found


def describe(names):
    """Each name that exists, and each member of a class, inherited ones too."""
    values = {}
    for name in names:
        module, _, last = name.rpartition(".")
        try:
            values[name] = getattr(importlib.import_module(module), last)
        except (ImportError, AttributeError):
            continue
    classes = {name: value for name, value in values.items() if _is_class(value)}
    found = {}
    for name, value in values.items():
        if name in classes:
            bases = [other for other, base in classes.items() if base in value.__mro__[1:]]
            found[name] = {"bases": bases}
            found.update({f"{name}.{member}": shape for member, shape in _members(value).items()})
        elif inspect.isfunction(value):
            found[name] = _function(value, False)
        else:
            found[name] = {"value": _value(value)}
    return found


def stored():
    lines = STORED.read_text().splitlines() if STORED.exists() else []
    return {name: json.loads(shape) for name, shape in (line.split(" ", 1) for line in lines)}


def with_inherited(shapes):
    """The stored file leaves out what a class has unchanged from a public base."""
    members = {}
    for name, shape in shapes.items():
        owner, _, member = name.rpartition(".")
        members.setdefault(owner, {})[member] = shape
    whole = dict(shapes)
    for name, shape in shapes.items():
        for base in sorted(shape.get("bases", ()), key=lambda base: -len(shapes[base]["bases"])):
            for member, inherited in members.get(base, {}).items():
                if member != "__init__":
                    whole.setdefault(f"{name}.{member}", inherited)
    return whole


def _parameter(argument):
    name, _, default = argument.partition("=")
    bare = name.lstrip("/*:")
    kind = next(kind for kind, mark in MARKS.items() if mark + bare == name)
    return griffe.Parameter(bare, kind=KINDS[kind], default=default or ("()" if "*" in name else None))


def _model(shapes):
    module = griffe.Module("api")
    for name, shape in shapes.items():
        if "arguments" in shape:
            member = griffe.Function(name, parameters=griffe.Parameters(*map(_parameter, shape["arguments"])))
        else:
            member = griffe.Class(name) if "bases" in shape else griffe.Attribute(name)
        member.public = True
        module.set_member([name], member)
    return module


def breakages(old, new):
    """What a program written for `old` may miss in `new`."""
    found = []
    for each in griffe.find_breaking_changes(_model(old), _model(new)):
        argument = next(
            (v for v in (each.old_value, each.new_value) if isinstance(v, griffe.Parameter)), None
        )
        found.append(f"{each.obj.name}{f'({argument.name})' if argument else ''}: {each.kind.value}")
    for name in old.keys() & new.keys():
        lost = set(old[name].get("bases", ())) - set(new[name].get("bases", ()))
        found += [f"{name}: No longer a subclass of {base}" for base in lost]
        if "value" in old[name] and old[name] != new[name]:
            found.append(f"{name}: Value was changed")
    return sorted(found)


def main():
    now, before = describe((HERE.parent / "public_names.txt").read_text().split()), stored()
    known = with_inherited(before)
    # Bases first, so that what a subclass inherits is known when its turn comes.
    for name in sorted((name for name in now if "bases" in now[name]), key=lambda n: len(now[n]["bases"])):
        before.setdefault(name, now[name])
        inherited = with_inherited(before)
        for member, shape in now.items():
            if member.rpartition(".")[0] == name and member not in known:
                if inherited.get(member) != shape:
                    before[member] = shape
                known[member] = shape
    added = {**{name: shape for name, shape in now.items() if name not in known}, **before}
    with STORED.open("a") as file:
        for name in sorted(added.keys() - stored().keys()):
            print(name, json.dumps(added[name]), file=file)


if __name__ == "__main__":
    sys.path[0] = str(HERE.parents[1])
    main()
