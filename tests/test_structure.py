"""The package's imports point one way, and the Trainer leans on few private methods."""

import ast
import graphlib
import importlib.util
import re

import transformers

import hf_mixradix
from hf_mixradix import MixedRadixTrainer
from tests.helpers import ROOT

LAYERS = [
    *("messages", "kernels", "codes", "heads", "backbones", "hub", "models", "fitting", "tasks", "training"),
    *("serving", "tables", "recipe", "demo", "*", "cli", "__main__"),
]
"""Lowest first. `*` is the package itself."""


def import_graph():
    """Map each module to those of ours that it imports anywhere, in functions and for type checking too."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in ROOT.glob("hf_mixradix/**/*.py")
    }
    graph = {}
    for module, path in paths.items():
        package, found = ".".join(path.relative_to(ROOT).parent.parts), set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                found |= {name if (name := f"{base}.{alias.name}") in paths else base for alias in node.names}
        graph[module] = found & paths.keys()
    return graph


def layer(module):
    name = (*module.split("."), "*")[1]
    return LAYERS.index(name if name in LAYERS else "*")


def test_imports_form_no_circle_and_never_reach_a_higher_layer():
    graph = import_graph()
    assert "hf_mixradix.heads.head" in graph["hf_mixradix.models.network"]
    graphlib.TopologicalSorter(graph).prepare()
    assert not [(module, used) for module in graph for used in graph[module] if layer(used) > layer(module)]


def test_only_the_command_imports_click_and_nothing_looks_at_how_python_was_started():
    sources = {path.relative_to(ROOT): path.read_text() for path in ROOT.glob("hf_mixradix/**/*.py")}
    with_click = [path for path, source in sources.items() if re.search(r"(import|from) click\b", source)]
    assert [path for path in with_click if path.parts[1] != "cli"] == []
    sniffing = re.compile(r"sys\.argv|os\._exit|modules\W+__main__")
    assert [path for path, source in sources.items() if sniffing.search(source)] == []


def test_the_trainer_is_one_class_with_at_most_five_private_overrides():
    assert MixedRadixTrainer.__bases__ == (transformers.Trainer,)
    private = {name for name in vars(MixedRadixTrainer) if name.startswith("_") and not name.endswith("__")}
    assert len(private & set(dir(transformers.Trainer))) <= 5


def test_the_manual_lists_every_public_name_and_every_private_one_that_is_borrowed():
    reference, architecture = ((ROOT / f"docs/{page}.md").read_text() for page in ("reference", "architecture"))
    assert not [name for name in hf_mixradix.__all__ if f"`{name}" not in reference]
    nodes = [node for path in ROOT.glob("hf_mixradix/**/*.py") for node in ast.walk(ast.parse(path.read_text()))]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)} | {"_replace", "_asdict", "_fields"}
    ours |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"}
    bases = (transformers.Trainer, transformers.PreTrainedModel, transformers.GenerationMixin, transformers.Pipeline)
    borrowed = {node.attr for node in attributes} - ours | {
        name for name in ours for base in bases if hasattr(base, name)
    }
    assert not [name for name in borrowed if re.fullmatch(r"_[^_]\w*", name) and name not in architecture]
