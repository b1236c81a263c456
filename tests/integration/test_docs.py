import re
import shlex

import pytest

from docs.generate import generate_pages, get_parameters, iterate_public_api, parse_docstring, parse_items
from growable.cli.commands import COMMANDS
from growable.tasks import parse_policy
from tests.support.home import REPOSITORY, TEXT, generate_names
from tests.support.tables import generate_load_table, save_table

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def find_examples(page):
    return re.findall(r"^```(sh|yaml|python)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if find_examples(page)], ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, home, monkeypatch, request):
    monkeypatch.chdir(home.path)
    home.write("book.txt", TEXT[:20_000])
    home.write("names.txt", "\n".join(generate_names()))
    save_table(home, generate_load_table(400))
    request.addfinalizer(lambda: [home("stop", run.name) for run in home.path.glob("runs/*")])
    variables = {}
    for kind, code in find_examples(page):
        if kind == "python":
            exec(code, variables)
        elif kind == "yaml":
            parse_policy(code, home.write(code.splitlines()[0].removeprefix("# "), code))
        else:
            for line in re.findall(r"^growable ([^>#\n]*)", code, re.M):
                home.run_command(*shlex.split(re.sub(r"--for \w+", "--for 1s", line)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_generated_pages_are_current():
    stale_pages = [path.name for path, text in generate_pages().items() if path.read_text(encoding="utf-8") != text]
    assert stale_pages == [], "Run `./dev docs`."


def test_every_public_object_has_a_description():
    assert [name for name, target in iterate_public_api() if not parse_docstring(target)[0]] == []


def test_public_docstrings_list_exactly_their_parameters():
    declared = {}
    documented = {}
    for name, target in iterate_public_api():
        parameters = get_parameters(target)
        if parameters is not None:
            declared[name] = {parameter.name for parameter in parameters}
            items = parse_items(parse_docstring(target)[1].get("Args", ""))
            documented[name] = {item.lstrip("*") for item, _ in items}
    assert documented == declared


def test_every_command_is_documented():
    manual = (REPOSITORY / "docs/commands.md").read_text(encoding="utf-8")
    assert [command for command in COMMANDS if not re.search(rf"(`|growable ){command}\b", manual)] == []
