"""The manual's snippets run, and its signatures and links are real."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import torch

import fusednorm

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
# A snippet that cannot run everywhere follows a line that says so.
CAPABILITY_FOR = {"<!-- needs a GPU -->\n": (7, 0), "<!-- needs a GPU with FP8 -->\n": (9, 0)}
FENCE = re.compile(r"^(<!-- needs .*?-->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
LIBRARIES = {
    "transformers": ["transformers"],
    "Trainer": ["accelerate"],
    "diffusers": ["diffusers", "peft"],
    "liger_kernel": ["liger_kernel"],
}
# What a snippet prints follows its `print`, as comments.
OUTPUT = re.compile(r"print\(.*\n((?:# .*\n)*)")
SIGNATURE = re.compile(r"^(\w+)\((.*?)\)", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    return [found for found in FENCE.finditer(page.read_text()) if found[2] == language]


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pages_with("python")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_pages_snippets_run_in_order_and_print_what_they_say(device, page, capsys):
    namespace, skipped = {"__name__": page.stem}, 0
    for block in blocks(page, "python"):
        if block[1] and not (
            device == "cuda" and torch.cuda.get_device_capability() >= CAPABILITY_FOR[block[1]]
        ):
            skipped += 1
            continue
        for library in (name for word in LIBRARIES if word in block[3] for name in LIBRARIES[word]):
            pytest.importorskip(library, reason=f"a snippet needs {library}")
        lines_above = "\n" * block.string.count("\n", 0, block.start(3))
        exec(compile(lines_above + block[3], page, "exec"), namespace)
        printed = "".join(f"# {line}\n" for line in capsys.readouterr().out.splitlines())
        if "Trainer(" not in block[3]:  # That prints its own progress.
            assert printed == "".join(OUTPUT.findall(block[3]))
    torch.compiler.reset()
    if skipped:
        pytest.skip(f"{skipped} of the snippets need a GPU, or one with FP8; the others ran")


@pytest.mark.parametrize("name", fusednorm.functional.__all__)
def test_each_function_is_shown_with_its_own_signature(name):
    texts = [block[3] for page in PAGES for block in blocks(page, "text")]
    [listed] = [
        found[2] for text in texts for found in SIGNATURE.finditer(text) if found[1] == name
    ]
    shown = ast.parse(f"def f({listed}): pass").body[0].args
    real = inspect.signature(getattr(fusednorm, name)).parameters

    positional = [key for key, p in real.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    keywords = [argument.arg for argument in shown.kwonlyargs]
    assert [argument.arg for argument in shown.args] == positional
    assert "OPTIONS" in keywords or [*positional, *keywords] == list(real)
    defaults = dict(zip(positional[::-1], shown.defaults[::-1], strict=False))
    defaults |= dict(zip(keywords, shown.kw_defaults, strict=True))
    defaults.pop("OPTIONS", None)
    for key, default in defaults.items():
        assert ast.literal_eval(default) == real[key].default, key


def test_the_api_page_names_everything_public():
    text = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in fusednorm.__all__ if not re.search(rf"\b{name}\b", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def exists(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not anchor or not target.exists():
            return target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        return anchor in [
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
        ]

    links = re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())
    assert [link for link in links if not exists(link)] == []
