"""The forms that a project's Python package takes."""

import kernels
import pytest

from builder.projects import build, import_folder, refusal, write

MANIFEST = '[general]\nname = "plain"\nuniversal = true\n'


@pytest.fixture
def package(tmp_path):
    write(tmp_path / "project", {"build.toml": MANIFEST, "torch-ext/plain/__init__.py": ""})
    return tmp_path / "project/torch-ext/plain"


def test_a_module_named_like_its_package(package):
    write(package, {"__init__.py": "from .plain import VALUE", "plain.py": "VALUE = 7"})
    output = build(package.parents[1])
    assert kernels.get_local_kernel(output.root, backend="cpu").VALUE == 7
    [variant] = (output.root / "build").iterdir()
    for folder in (output.package, variant, variant / "plain"):
        assert import_folder(folder).VALUE == 7


def test_an_import_of_itself_by_name_is_a_warning(package, capfd):
    text = "import plainer\nfrom . import a\nimport plain.a\ndef f():\n    from plain import a\n"
    write(package, {"inner/b.py": text})
    build(package.parents[1])
    places = [line.split()[1] for line in capfd.readouterr().err.splitlines() if "warning" in line]
    assert places == ["torch-ext/plain/inner/b.py:3", "torch-ext/plain/inner/b.py:5"]


def test_a_linked_subpackage_is_packaged(package, tmp_path):
    (package / "inner").symlink_to(write(tmp_path / "shared", {"__init__.py": "VALUE = 7"}))
    write(package, {"__init__.py": "from .inner import VALUE"})
    output = build(package.parents[1])
    assert not (output.package / "inner").is_symlink()
    assert import_folder(output.package).VALUE == 7


@pytest.mark.parametrize(
    ("target", "message"), [("absent", "which is not there"), (".", "a folder that holds it")]
)
def test_a_link_that_leads_nowhere_is_refused(package, capfd, target, message):
    (package / "inner").symlink_to(target)
    line = refusal(capfd, "build", package.parents[1])
    assert "inner links to" in line and message in line
