"""Other libraries' private names stay inside `_compat`, where each module checks itself and has canaries."""

import ast
import functools
import importlib
import inspect
import re
import textwrap
from pathlib import Path

import pytest
import torch

import shardwright
from shardwright import versions

PACKAGE = Path(shardwright.__file__).parent
PRIVATE = re.compile(r"_+[A-Za-z]\w*(?<!__)")
# Python documents these: they are namedtuple's, and those of `os` and `sys`.
DOCUMENTED = {"_asdict", "_field_defaults", "_fields", "_make", "_replace", "_exit", "_getframe", "_current_frames"}
# Ours, on objects of the user's. Any other such name starts with `_shardwright`, or is declared in a class of ours.
PLANTED = {"_hidden"}
# Their string arguments are pieces of text, and no names.
TEXT_METHODS = {"startswith", "endswith", "removeprefix", "removesuffix", "partition", "rpartition", "split"}
TOOLS = (".probes", ".patching")  # the other modules are written with these, which use no library's names
MODULES = [name for name in versions.compat_modules() if not name.endswith(TOOLS)]


def defined_in(tree):
    """The names of functions, classes, variables and of the attributes that are assigned on `self`."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif is_on_self(node) and isinstance(node.ctx, ast.Store):
            yield node.attr
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            yield from re.findall(r"^vars\(self\)\['(\w+)'\]$", ast.unparse(node))


def is_on_self(node):
    return isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self"


@functools.cache
def members_of(kind):
    """What another library's class defines. To assign or override such a name does not make it ours."""
    names = set()
    for base in kind.__mro__:
        if not base.__module__.startswith(("shardwright", "builtins", "typing", "abc")):
            names |= set(vars(base))
            if inspect.isfunction(init := vars(base).get("__init__")) and Path(init.__code__.co_filename).is_file():
                names |= {name for name in (*init.__code__.co_names, *init.__code__.co_consts) if isinstance(name, str)}
    return names


def names_used(node):
    """Attributes, imports, keywords, and strings that may be handed to `getattr`, `vars` or `import_module`."""
    if isinstance(node, ast.Attribute):
        return [node.attr]
    if isinstance(node, ast.keyword):
        return [node.arg or ""]
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and re.fullmatch(r"[\w.:]+", node.value):
        return re.split(r"[.:]+", node.value)
    return []


def imported(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom) and not node.level:
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return []


def pieces_of_text(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            yield from node.values
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in TEXT_METHODS:
            for argument in node.args:
                yield from (each for each in ast.walk(argument) if isinstance(each, ast.Constant))


def foreign_names(tree, ours, classes):
    """Returns the line and the name of each use. `classes` has the module's classes by name."""
    found, text = set(), set(pieces_of_text(tree))
    on_others = ours - members_of(torch.nn.Module) - members_of(torch.Tensor) - members_of(torch.optim.Optimizer)
    for node in ast.walk(tree):
        if node not in text:
            own = ours if is_on_self(node) else on_others
            names = [name for name in names_used(node) if name not in own and not name.startswith("_shardwright")]
            names += [name for path in imported(node) if not path.startswith("shardwright") for name in path.split(".")]
            found |= {(node.lineno, name) for name in names}
        if isinstance(node, ast.ClassDef) and node.name in classes:
            inherited = members_of(classes[node.name])
            found |= {
                (each.lineno, each.attr) for each in ast.walk(node) if is_on_self(each) and each.attr in inherited
            }
            methods = [each for each in node.body if isinstance(each, ast.FunctionDef)]
            found |= {(each.lineno, each.name) for each in methods if each.name in inherited}
    return sorted((line, name) for line, name in found if PRIVATE.fullmatch(name) and name not in DOCUMENTED)


def classes_of(path, tree):
    if not any(isinstance(node, ast.ClassDef) and node.bases for node in tree.body):
        return {}
    name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    return dict(inspect.getmembers(import_or_skip(name), inspect.isclass))


def import_or_skip(name):
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if "." in error.name:  # the library is there, and has changed
            raise
        pytest.skip(f"{error.name} is not installed")


def test_no_module_outside_compat_uses_a_private_name_of_another_library():
    trees = {path: ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}
    trees = {path: tree for path, tree in trees.items() if "_compat" not in path.relative_to(PACKAGE).parts}
    ours = PLANTED | {name for tree in trees.values() for name in defined_in(tree)}
    uses = [
        f"{path.relative_to(PACKAGE)}:{line} {name}"
        for path, tree in trees.items()
        for line, name in foreign_names(tree, ours, classes_of(path, tree))
    ]
    if uses:
        pytest.fail("\n".join(["Move these to _compat:", *uses]), pytrace=False)


def test_each_way_to_reach_a_private_name_is_found():
    tree = ast.parse(
        textwrap.dedent("""\
        import torch._a
        from torch._b import c, _d
        x._e, getattr(x, "_f"), vars(x)["_g"], vars(x).update(_h=1), import_module("torch._i")
        class Layer(Module):
            def _apply(self): self._buffers = self._mine = x._replace(), x.__class__, name.endswith("_size")
        """)
    )
    found = foreign_names(tree, set(defined_in(tree)), {"Layer": torch.nn.Module})
    assert [name for _, name in found] == "_a _b _d _e _f _g _h _i _apply _buffers".split()


@pytest.mark.parametrize("name", MODULES, ids=lambda name: name.rpartition(".")[2])
def test_each_compat_module_has_canaries_and_a_check_that_passes(name):
    assert Path(__file__).with_name(f"test_{name.rpartition('.')[2]}.py").exists()
    assert callable(import_or_skip(name).check)
    streams = torch.get_rng_state()
    assert versions.run_checks([name]) == []
    assert torch.equal(torch.get_rng_state(), streams)
