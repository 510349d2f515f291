"""Below suite/recipes/, code asks the settings what a recipe needs, and never which recipe it is."""

import ast
from pathlib import Path

import pytest

from suite.config.online import RECIPES
from suite.config.recipes import RecipeSettings

ROOT = Path(__file__).parents[2]
MAY_KNOW = ("suite/recipes/", "suite/config/recipes.py", "suite/config/online.py")
CLASSES = {kind.__name__ for recipe in RECIPES.values() for kind in recipe.__mro__} - {
    kind.__name__ for kind in RecipeSettings.__mro__
}


def knowledge(source):
    """The lines that name a recipe's settings class, compare `recipe` with a name, or probe the algorithm's keys."""
    lines = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.alias(name=name) | ast.Attribute(attr=name) if name in CLASSES:
                lines.add(node.lineno)
            case ast.Compare(left=ast.Name(id="recipe") | ast.Attribute(attr="recipe")):
                if any(isinstance(part, ast.Constant) and part.value in RECIPES for part in ast.walk(node)):
                    lines.add(node.lineno)
            case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[owner, ast.Constant(), *_]):
                if ast.unparse(owner).endswith("algorithm"):
                    lines.add(node.lineno)
    return sorted(lines)


def test_only_recipes_know_a_recipe():
    found = []
    for package in ("hetsuite", "launchers", "suite"):
        for path in (ROOT / package).rglob("*.py"):
            name = path.relative_to(ROOT).as_posix()
            if not name.startswith(MAY_KNOW):
                found += [f"{name}:{line}" for line in knowledge(path.read_bytes())]
    assert not found, "declare what this needs on RecipeSettings"


@pytest.mark.parametrize(
    "source",
    [
        "from suite.config.online import GkdSettings as Other",
        "isinstance(algorithm, recipes.RankingSettings)",
        "config.algorithm.recipe == 'ppo'",
        "recipe in ('grpo', 'gkd')",
        "getattr(config.algorithm, 'seq_kd', False)",
    ],
)
def test_a_planted_line_is_found(source):
    assert knowledge(source) == [1]
