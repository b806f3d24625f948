import re
import runpy

import pytest
import rlme.rewards
from helpers import ROOT

import rlme
from results.publish import with_tables
from rlme.config.files import built_in
from rlme.scoring.registry import installed_rewards

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = [block for page in PAGES for block in re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL)]


def page(name):
    return (ROOT / "docs" / name).read_text()


def test_the_reference_pages_are_up_to_date():
    for name, write in runpy.run_path(ROOT / "docs/write_reference.py")["PAGES"].items():
        assert page(name) == write(), "Run `make docs`."


def test_every_public_name_reward_and_recipe_is_listed():
    assert all(f"`rlme.{name}" in page("interface.md") for name in rlme.__all__)
    assert all(f"`{name}`" in page("interface.md") for name in rlme.rewards.__all__)
    assert all(f"`{name}`" in page("rewards.md") for name in installed_rewards())
    assert all(f"`{name}`" in page("training.md") for name in [*built_in("recipe"), *built_in("setup")])


def test_links_lead_to_files_and_headings():
    for path in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", path.read_text()):
            target = path.parent / (name or path.name)
            assert target.exists()
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_tables_of_results_are_those_of_the_kept_metrics():
    tabled = [text for path in PAGES if "<!-- results/" in (text := path.read_text())]
    assert tabled and tabled == list(map(with_tables, tabled))


@pytest.mark.parametrize("recipe", RECIPES, ids=range(len(RECIPES)))
def test_the_recipes_in_the_manual_are_accepted(cli, tmp_path, recipe):
    (tmp_path / "recipe.toml").write_text(recipe)
    (tmp_path / "rows.jsonl").write_text('{"question": "Why?", "channel": "chat"}\n')
    assert cli("train", "--recipe", "recipe.toml", "--data", "rows.jsonl", "--dry-run").status == 0
