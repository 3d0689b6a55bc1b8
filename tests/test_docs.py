"""The manual's code runs, and its tables and links are complete."""

import ast
import re

import pytest

import hvdrl
from hvdrl import adapter
from hvdrl.options import FIELDS
from tests.resume.support import saved_steps
from tests.support import tracking
from tests.support.processes import ROOT, horovodrun, hvdrl_run, write_script
from tests.test_surface import PARTS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code(page):
    return re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


@pytest.mark.thorough
def test_the_readmes_script(launch, folder):
    ended = launch(*horovodrun(2)[0], write_script(folder, code("README.md")))
    assert (ended.code, "3 x Adam" in ended.err, (folder / "sac.d3").exists()) == (0, True, True), ended


@pytest.mark.thorough
def test_the_quick_start_learns(launch, folder):
    ended = launch(*horovodrun(2)[0], write_script(folder, code("docs/quick-start.md")), tracking=True)
    assert (ended.code, (folder / "policy.pt").exists()) == (0, True), ended
    returns = [value for _, value in tracking.curve(folder, *tracking.runs(folder), "return")]
    assert sum(returns[-10:]) > 1.5 * sum(returns[:10])


@pytest.mark.thorough
def test_the_cleanrl_page_learns(launch, folder):
    ended = launch(*hvdrl_run(2), write_script(folder, code("docs/cleanrl.md")), tracking=True)
    assert (ended.code, "HvdrlWarning" in ended.err, len([*folder.glob("runs/*/policy.pt")])) == (
        0,
        False,
        1,
    ), ended
    falls = [value for _, value in tracking.curve(folder, *tracking.runs(folder), "falls")]
    assert sum(falls[-5:]) < 0.5 * sum(falls[:5])


@pytest.mark.thorough
def test_the_divided_ppo_learns(launch, folder):
    ended = launch(*hvdrl_run(2), "--split", write_script(folder, code("docs/split.md")), tracking=True)
    assert (ended.code, "HvdrlWarning" in ended.err) == (0, False), ended
    falls = [value for _, value in tracking.curve(folder, *tracking.runs(folder), "falls")]
    assert (15 < falls[0] < 32, sum(falls[-5:]) < 0.5 * sum(falls[:5])) == (True, True)


@pytest.mark.slow
def test_the_optuna_study(launch, folder):
    ended = launch(*hvdrl_run(2), write_script(folder, code("docs/optuna.md")))
    assert (ended.code, "HvdrlWarning" in ended.err, ended.err.count("finished with value")) == (
        0,
        False,
        3,
    ), ended


@pytest.mark.slow
def test_the_resumable_loop(launch, folder):
    ended = launch(*horovodrun(2)[0], write_script(folder, code("docs/checkpoints.md")))
    assert (ended.code, saved_steps(folder / "saved")) == (0, [100, 200, 300]), ended


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_is_complete():
    options, api = ((ROOT / "docs" / name).read_text() for name in ("options.md", "api.md"))
    assert [name for name in FIELDS if f"| `{name}` |" not in options] == []
    assert [name for name in hvdrl.__all__ if f"`{name}" not in api] == []
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_kits_manual_is_complete():
    page = (ROOT / "docs/adapters.md").read_text()
    members = [
        name for kind in (adapter.Session, adapter.Adapter, *PARTS) for name in vars(kind) if name[0] != "_"
    ]
    assert [name for name in (*adapter.__all__, *members) if not re.search(rf"`(\w+\.)?{name}\b", page)] == []


# A checkpoint's key, two suffixes, and names of our own classes.
NOT_THE_LIBRARYS = {"_name", "_min", "_max", "_Dataset", "_Stride", "_Locals", "_passed", "_replace"}
NOT_THE_LIBRARYS |= {"_ended", "_rewards", "_unpooled"}


def private_names(source):
    """Those of a library: what an adapter reads, patches or imports, other than through `self`."""
    used = set()
    for path in [source] if source.is_file() else source.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                used.add(node.attr)
            elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w ]+", str(node.value)):
                used.update(str(node.value).split())
            elif isinstance(node, ast.ImportFrom):
                used.update(node.module.split("."))
    return {name for name in used if re.fullmatch(r"_[a-zA-Z]\w+", name)} - NOT_THE_LIBRARYS


@pytest.mark.parametrize("name", sorted(p.name for p in (ROOT / "adapters").iterdir() if p.name[0] != "_"))
def test_each_adapters_private_names_are_listed(name):
    sections = (ROOT / "docs/private-names.md").read_text().split("\n## ")
    (section,) = (text for text in sections if f"`adapters/{name}`" in text)
    assert set(re.findall(r"\b_[a-zA-Z]\w+", section)) == private_names(ROOT / "adapters" / name)
