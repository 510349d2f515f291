"""The example configs that ship with the package."""

import re
from pathlib import Path

from suite.common.errors import ConfigError
from suite.config.entries import suggest

_PACKAGE = Path(__file__).parents[1]
# In a wheel, or else in a checkout.
FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def examples() -> dict[str, str]:
    """Each name, with the comment on its first line."""
    return {path.stem: path.read_text().partition("\n")[0].lstrip("# ") for path in sorted(FOLDER.glob("*.yaml"))}


def copy_example(name: str, folder: Path) -> list[Path]:
    """Copy it with the files that it names. Nothing is written if that would replace a file that differs."""
    name = name.removesuffix(".yaml")
    if name not in examples():
        fix = suggest(name, examples()) or f"Choose from {', '.join(examples())}."
        raise ConfigError(f"there is no example {name!r}. {fix}")
    mentioned = re.findall(r"\w+/\w+\.\w+", (FOLDER / f"{name}.yaml").read_text())
    files = [f"{name}.yaml", *(file for file in dict.fromkeys(mentioned) if (FOLDER / file).is_file())]
    for rows in dict.fromkeys(Path(file).parent for file in mentioned):
        files += [str(rows / picture.name) for picture in sorted((FOLDER / rows).glob("*.png"))]
    for file in files:
        if (folder / file).exists() and (folder / file).read_bytes() != (FOLDER / file).read_bytes():
            raise ConfigError(f"{folder / file} exists and differs from the example. Move it, or use another folder.")
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_bytes((FOLDER / file).read_bytes())
    return [folder / file for file in files]
