"""Import a build by its name, and from each variant as the loader does: import_kernel.py OUT."""

import importlib.util
import sys
from pathlib import Path


def main(out: Path) -> None:
    for index, file in enumerate(sorted(out.glob("build/*/__init__.py"))):
        # The name is not importable under the loader, so an import of itself by name must fail.
        path, sys.path = sys.path, [entry for entry in sys.path if entry != str(out / "python")]
        spec = importlib.util.spec_from_file_location(f"variant_{index}", file)
        assert spec and spec.loader
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
            print(f"imported {file.parent.name}")
        except ModuleNotFoundError as error:
            if not (out / "python" / str(error.name)).is_dir():
                raise
            print(f"warning: {file.parent.name} imports itself by name, so only its wheel loads")
        sys.path = path
    for package in (out / "python").iterdir():
        importlib.import_module(package.name)
        print(f"imported {package.name}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
