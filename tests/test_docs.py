import re
import runpy

import pytest
import rlme.rewards
from helpers import ROOT

import rlme
from rlme.config.layers import built_in
from rlme.scoring.registry import plugin_names

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = [block for page in PAGES for block in re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL)]


def page(name):
    return (ROOT / "docs" / name).read_text()


def test_the_settings_page_is_the_schemas():
    assert page("settings.md") == runpy.run_path(ROOT / "docs/write_settings.py")["settings_page"]()


def test_every_public_name_reward_and_recipe_is_listed():
    assert all(f"`rlme.{name}" in page("interface.md") for name in rlme.__all__)
    assert all(f"`{name}`" in page("interface.md") for name in rlme.rewards.__all__)
    assert all(f"`{name}`" in page("rewards.md") for name in plugin_names())
    assert all(f"`{name}`" in page("training.md") for name in built_in("recipe"))


def test_links_lead_to_files():
    links = [(path, link) for path in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", path.read_text())]
    assert [link for path, link in links if not (path.parent / link).exists()] == []


@pytest.mark.parametrize("recipe", RECIPES, ids=range(len(RECIPES)))
def test_the_recipes_in_the_manual_are_accepted(cli, tmp_path, recipe):
    (tmp_path / "recipe.toml").write_text(recipe)
    (tmp_path / "rows.jsonl").write_text('{"question": "Why?", "channel": "chat"}\n')
    assert cli("train", "--recipe", "recipe.toml", "--data", "rows.jsonl", "--dry-run").status == 0
