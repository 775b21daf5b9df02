"""The manual against the code, with no cluster. tests/integration/test_examples.py runs what can be run."""

import inspect
import re
import shlex

from cyclopts import CoercionError, CycloptsError, MissingArgumentError

from sublet.accounting import owner_activity
from sublet.config import load
from sublet.contracts import subjects
from sublet.jobspec import job_file
from sublet_cli import app
from sublet_policy.inputs import policy_file
from tests.support import manual
from tools import reference, schemas


def test_generated_pages_are_current():
    generated = reference.generate()
    assert {name: manual.PAGES[name] for name in generated} == generated, "run: make schemas"


def test_every_subject_that_the_code_makes_is_in_the_reference():
    patterns = [re.sub(r"\\\{\w+\\\}", "[^.]+", re.escape(it.address)) for it in schemas.CHANNELS.values()]
    made = [
        function(*("idle" if it == "kind" else "x" for it in inspect.signature(function).parameters))
        for name, function in inspect.getmembers(subjects, inspect.isfunction)
        if name
        not in ("token", "name_in", "get_limits", "policy_requests")  # helpers, and the broker's own routing
    ] + [subjects.SUBMIT, subjects.limits_key(None)]
    as_users_see_them = [it.replace("out.x.", "out.") for it in made]
    assert [it for it in as_users_see_them if not re.fullmatch("|".join(patterns), it)] == []


def test_every_link_leads_somewhere():
    def leads_somewhere(page, link):
        path, _, anchor = link.partition("#")
        target = (manual.ROOT if page == "README.md" else reference.FOLDER) / (path or page)
        if not (anchor and target.is_file()):
            return target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
        return anchor in {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}

    links = [
        (page, it)
        for page, text in manual.PAGES.items()
        for it in re.findall(r"\]\((?!https?:)(\S+?)\)", text)
    ]
    assert len(links) > 100
    assert [it for it in links if not leads_somewhere(*it)] == []
    assert not any(leads_somewhere("jobs.md", it) for it in ("nonesuch.md", "#nonesuch", "web.md#stopping"))


def test_the_example_trace_means_what_its_page_says(tmp_path):
    ((_, code),) = [it for it in manual.blocks("csv") if it[0] == "placement.md"]
    (tmp_path / "trace.csv").write_text(code)
    assert owner_activity.read(tmp_path / "trace.csv") == (
        {("gpu1", 0): [(3600, 10800)], ("gpu1", 1): []},
        86400,
    )


def mistake(parser, line, whole):
    """What is wrong with a command line. One that is not `whole` may leave out arguments, and have placeholders."""
    words = shlex.split(re.split(r" [>|] ", line)[0], comments=True)[1:]
    try:
        parser.parse_args(words, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        placeholder = isinstance(error, CoercionError) and error.token and error.token.value.isupper()
        if whole or not (placeholder or isinstance(error, MissingArgumentError)):
            return str(error)
    return None


def test_every_command_line_parses():
    parser = app.build()
    lines = [
        (page, found, True)
        for page, code in manual.blocks("sh") + manual.blocks("")
        for found in re.findall(r"(?:^|^\$ |-- |CUDA_\S+ |exec (?:-T )?\w+ )(sublet .*)", code, re.M)
    ]
    for page, span in manual.mentions():
        if "COMMAND --help" not in span:  # `[--gpu N]` is `--gpu N`, and `set\|clear` is `set`
            lines.append((page, re.sub(r"[\[\]]|\\\|\w+", "", span), False))
    assert len(lines) > 100
    assert [(page, line, it) for page, line, whole in lines if (it := mistake(parser, line, whole))] == []
    wrong = ["sublet nonesuch", "sublet user nonesuch", "sublet jobs --nonesuch", "sublet jobs --state x"]
    assert all(mistake(parser, it, whole=False) for it in wrong)


def test_every_toml_block_loads(tmp_path):
    assert manual.load_toml_blocks(manual.PAGES, tmp_path) == {job_file.read, policy_file.read, load.load}
