"""Writes datapipes/_core/methods.py, which has `pipe.map(...)` for `Mapper(pipe, ...)` and so on.

Each exported stage with a lower-case `_stage_name` gets a method of that name, with the arguments of its
constructor. With `--check` nothing is written, and the exit status is 1 if the file is stale.
"""

from __future__ import annotations

import ast
import builtins
import copy
import functools
import re
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
TARGET = ROOT / "datapipes/_core/methods.py"

# The methods whose classes have no `_stage_name`, and what each returns if that is not one pipe.
ITER_METHODS = {
    "fork": ("iter.Forker", "list[IterDataPipe[T_co]]"),
    "demux": ("iter.Demultiplexer", "list[IterDataPipe[T_co]]"),
    "round_robin_demux": ("iter.RoundRobinDemultiplexer", "list[IterDataPipe[T_co]]"),
    "unzip": ("iter.UnZipper", "list[IterDataPipe[Any]]"),
    "random_split": ("iter.RandomSplitter", "Any"),
    "to_map_datapipe": ("map.IterToMapConverter", ""),
}
MAP_METHODS = {
    "to_iter_datapipe": ("iter.MapToIterConverter", ""),
    "map": ("map.Mapper", ""),
    "batch": ("map.Batcher", ""),
    "concat": ("map.Concater", ""),
    "zip": ("map.Zipper", ""),
    "unzip": ("map.UnZipper", "list[MapDataPipe[Any]]"),
    "in_memory_cache": ("map.InMemoryCacheHolder", ""),
    "shuffle": ("map.Shuffler", ""),
}
# How the type of the outputs follows from the arguments. `{options}` stands for the keyword-only ones.
OVERLOADS = {
    "iter.Mapper": [
        ("fn: Callable[[T_co], U], {options}", "U"),
        ("fn: Callable[..., Any], input_col: Any, output_col: Any = ..., {options}", "Any"),
    ],
    "iter.FlatMapper": [
        ("fn: Callable[[T_co], Iterable[U]], {options}", "U"),
        ("fn: Callable[..., Any] | None = ..., input_col: Any = ..., {options}", "Any"),
    ],
    "iter.Zipper": [
        ("second: Iterable[U], /", "tuple[T_co, U]"),
        ("second: Iterable[U], third: Iterable[V], /", "tuple[T_co, U, V]"),
        ("*datapipes: Any", "tuple[Any, ...]"),
    ],
    "map.Mapper": [("", "T_co"), ("fn: Callable[[T_co], U]", "U")],
}
ITEM_TYPES = {
    "iter.Batcher": "list[T_co]",
    "map.Batcher": "list[T_co]",
    "iter.MaxTokenBucketizer": "list[T_co]",
    "iter.Enumerator": "tuple[int, T_co]",
    "iter.UnBatcher": "Any",
}
# These have methods of their own, such as `set_seed`, that a program may call on the result.
PROTOCOLS = {"Shuffling": "ShufflingPipe", "ShardingFilter": "ShardingPipe"}
# The folders that the core may not import.
ABOVE_CORE = ("_torchdata", "_stages", "_sources", "_formats", "_store", "_plan", "iter", "map", "utils")

HEADER = '''"""The stages as methods. Do not edit: tools/method_forms.py writes this file."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from datapipes._core.late import given, map_stages, stages
{imports}

if TYPE_CHECKING:
    from datapipes._core.pipe import IterDataPipe, MapDataPipe, ShardingPipe, ShufflingPipe
{type_imports}

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")
V = TypeVar("V")
'''


class Found(NamedTuple):
    """A definition of ours, or the statement that imports another library's."""

    module: str
    node: ast.stmt


@functools.cache
def definitions(module: str) -> dict[str, ast.stmt]:
    path = ROOT / module.replace(".", "/")
    path = path.with_suffix(".py") if path.with_suffix(".py").exists() else path / "__init__.py"
    body = ast.parse(path.read_text()).body
    found: dict[str, ast.stmt] = {}
    for node in body:
        if isinstance(node, ast.If):
            body += node.body
        elif isinstance(node, ast.ClassDef | ast.FunctionDef):
            found[node.name] = node
        elif isinstance(node, ast.Import):
            found.update({name.asname or name.name: ast.Import([name]) for name in node.names})
        elif isinstance(node, ast.ImportFrom):
            found.update({n.asname or n.name: ast.ImportFrom(node.module, [n], 0) for n in node.names})
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            both = isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple)
            for name, value in zip(target.elts, node.value.elts) if both else [(target, node.value)]:
                found[ast.unparse(name)] = ast.Expr(value)
    return found


def find(module: str, name: str) -> Found | None:
    node = definitions(module).get(name)
    if isinstance(node, ast.ImportFrom) and str(node.module).startswith("datapipes."):
        if node.module == "datapipes._torch_shim":
            return Found(module, node)
        return find(str(node.module), node.names[0].name)
    return node and Found(module, node)


def lineage(stage: Found) -> Iterator[Found]:
    """The class, and then its bases."""
    yield stage
    for base in () if stage.node.name in ("IterDataPipe", "MapDataPipe") else stage.node.bases:
        found = find(stage.module, ast.unparse(base).partition("[")[0])
        if found and isinstance(found.node, ast.ClassDef):
            yield from lineage(found)


def constructor(stage: Found) -> Found:
    for each in lineage(stage):
        functions = {node.name: node for node in each.node.body if isinstance(node, ast.FunctionDef)}
        if function := functions.get("__init__") or functions.get("__new__"):
            return Found(each.module, function)
    raise LookupError(f"{stage.node.name} has no constructor.")


class Portable(ast.NodeTransformer):
    """Rewrites a stage's type or default so that the core can spell it, and collects the imports for it."""

    def __init__(self, module: str, imports: set[str], unknown: str) -> None:
        self.module, self.imports, self.unknown = module, imports, unknown

    def visit_Name(self, node: ast.Name) -> ast.expr:
        found = find(self.module, node.id)
        if found is None:
            return node if hasattr(builtins, node.id) else ast.Name(self.unknown)
        if isinstance(found.node, ast.Import | ast.ImportFrom):
            self.imports.add(ast.unparse(found.node))
            return node
        value = found.node.value if isinstance(found.node, ast.Expr) else None
        if isinstance(found.node, ast.FunctionDef) or isinstance(value, ast.Call):
            return ast.Name(self.unknown)
        if found.module.split(".")[1] not in ABOVE_CORE:
            self.imports.add(f"from {found.module} import {node.id}")
            return node
        if value is None:
            return ast.Name(self.unknown)
        return Portable(found.module, self.imports, self.unknown).visit(copy.deepcopy(value))

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        return node.value if ast.unparse(node.value) == self.unknown else node


class Writer:
    def __init__(self) -> None:
        self.imports: set[str] = set()
        self.type_imports: set[str] = set()

    def spelt(self, module: str, annotation: ast.expr) -> str:
        return ast.unparse(Portable(module, self.type_imports, "Any").visit(copy.deepcopy(annotation)))

    def item_type(self, stage: Found, names: set[str]) -> str:
        bases = ((each.module, base) for each in lineage(stage) for base in each.node.bases)
        module, item = next((module, base.slice) for module, base in bases if isinstance(base, ast.Subscript))
        if ast.unparse(item) != "T_co":
            return self.spelt(module, item)
        return "Any" if names & {"fn", "async_fn", "datapipes"} else "T_co"

    def arguments(self, module: str, function: ast.FunctionDef) -> tuple[list[str], list[str]]:
        """The method's parameters after `self`, and what it passes on."""
        own, declared, passed = function.args, [], []

        def add(argument: ast.arg, default: ast.expr | None, star: str = "", keyword: bool = False) -> None:
            name, kind = argument.arg, self.spelt(module, argument.annotation)
            value = default and Portable(module, self.imports, "_ours").visit(copy.deepcopy(default))
            if value and "_ours" in ast.unparse(value):  # the core cannot name a stage's own function
                declared.append(f"{name}: {kind} | None = None")
                passed.append(f"**given({name}={name})")
                return
            declared.append(f"{star}{name}: {kind}" + (f" = {ast.unparse(value)}" if value else ""))
            by_name = not star and (keyword or any(each.startswith("**") for each in passed))
            passed.append(f"{name}={name}" if by_name else star + name)

        defaults = [None] * (len(own.args) - len(own.defaults)) + own.defaults
        for argument, default in list(zip(own.args, defaults))[2:]:
            add(argument, default)
        if own.vararg:
            add(own.vararg, None, "*")
        elif own.kwonlyargs:
            declared.append("*")
        for argument, default in zip(own.kwonlyargs, own.kw_defaults):
            add(argument, default, keyword=True)
        if own.kwarg:
            add(own.kwarg, None, "**")
        return declared, passed

    def method(self, name: str, public: str, returns: str) -> str:
        package, _, class_name = public.partition(".")
        stage = find(f"datapipes.{package}", class_name)
        declared, passed = self.arguments(*constructor(stage))
        family = [each.node.name for each in lineage(stage)]
        pipe = "MapDataPipe" if "MapDataPipe" in family else "IterDataPipe"
        pipe = next((PROTOCOLS[each] for each in family if each in PROTOCOLS), pipe)
        if not returns:
            names = {each.lstrip("*") for each in passed}
            returns = f"{pipe}[{ITEM_TYPES.get(public) or self.item_type(stage, names)}]"
        options = ", ".join(declared[declared.index("*") :]) if "*" in declared else ""
        lines = []
        for signature, item in OVERLOADS.get(public, ()):
            signature = f"self, {signature.format(options=options)}".rstrip(", ")
            lines += ["@overload", f"def {name}({signature}) -> {pipe}[{item}]: ...", ""]
        returns = f"{pipe}[Any]" if lines else returns
        summary = re.split(r"(?<=\.)\s", ast.get_docstring(stage.node))[0]
        doc = textwrap.wrap(f'"""{summary} See `{public.removeprefix("iter.")}`."""', 102)
        if len(doc) > 1:
            doc[-1:] = [doc[-1][:-3], '"""']
        owner = "stages" if package == "iter" else "map_stages"
        lines += [
            f"def {name}({', '.join(['self', *declared])}) -> {returns}:",
            *(f"    {line}" for line in doc),
            f"    return {owner}.{class_name}({', '.join(['self', *passed])})",
        ]
        return "".join(f"    {line}\n" for line in lines)


def named_stages() -> dict[str, tuple[str, str]]:
    found = {}
    for name in definitions("datapipes.iter"):
        node = find("datapipes.iter", name).node
        for line in node.body if isinstance(node, ast.ClassDef) else ():
            is_name = isinstance(line, ast.Assign) and ast.unparse(line.targets[0]) == "_stage_name"
            if is_name and line.value.value.islower():
                found[line.value.value] = (f"iter.{name}", "")
    return found


def generated() -> str:
    writer, classes = Writer(), ""
    of_iter = {name: each for name, each in named_stages().items() if each not in MAP_METHODS.values()}
    for kind, methods in (("Iter", of_iter | ITER_METHODS), ("Map", MAP_METHODS)):
        classes += f'\n\nclass {kind}Methods(Generic[T_co]):\n    """Mixed into `{kind}DataPipe`."""\n\n'
        classes += "\n".join(writer.method(name, *methods[name]) for name in sorted(methods))
    standard = {line for line in writer.type_imports if line.split()[1] in ("typing", "collections.abc")}
    text = HEADER.format(
        imports="\n".join(writer.imports | standard),
        type_imports="\n".join(f"    {line}" for line in writer.type_imports - writer.imports - standard),
    )
    text += classes
    for step in (["check", "--select=I,F401", "--fix-only"], ["format"]):
        command = [sys.executable, "-m", "ruff", *step, "--quiet", "--stdin-filename", str(TARGET)]
        text = subprocess.check_output(command, input=text, text=True, cwd=ROOT)
    return text


if __name__ == "__main__":
    if sys.argv[1:] != ["--check"]:
        TARGET.write_text(generated())
    elif TARGET.read_text() != generated():
        sys.exit("datapipes/_core/methods.py is stale. Run: python tools/method_forms.py")
