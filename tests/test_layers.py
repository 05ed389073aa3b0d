import ast
from pathlib import Path

import tailbite

# From the bottom up; packages of one entry are peers, and do not import each other.
LAYERS = ["errors", "runtime", "rowwise", "trellis", "cache", "attention", "recurrent", "deepseek_v4", "memory"]
LAYERS += ["checkpoint", "layers", "families", "hosted", "engine", "server", "convert", "evaluate"]
LAYERS += ["vllm_plugin", "compat", "bench", "cli"]
HEIGHT = {package: height for height, names in enumerate(LAYERS) for package in names.split()}


def imports():
    root = Path(tailbite.__file__).parent
    for file in root.glob("*/**/*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                    yield file.relative_to(root).parts[0], name.split("."), file


def test_imports_point_down():
    for package, name, file in imports():
        if name[0] == "tailbite" and name[1] in HEIGHT and name[1] != package:
            assert HEIGHT[name[1]] < HEIGHT[package], f"{file} imports {name[1]}"


def test_operators_know_nothing_of_their_hosts():
    for package, name, file in imports():
        if HEIGHT[package] < HEIGHT["checkpoint"]:
            assert name[0] not in ("transformers", "vllm", "typer", "rich"), f"{file} imports {name[0]}"


def test_the_server_leaves_tensors_to_the_engine():
    assert not [file for package, name, file in imports() if package == "server" and name[0] == "torch"]
