import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_import_linter_sees_every_folder():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["root_packages"]
    folders = {path.parent for path in (ROOT / "src").rglob("*.py") if not path.with_name("__init__.py").exists()}
    assert set(listed) == {"tilewright", *(".".join(folder.relative_to(ROOT / "src").parts) for folder in folders)}
