"""What released commits wrote, as tools/keep_release stored it."""

import tarfile
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "releases"
HOME = "/tmp/hetsuite-release"  # where the files were written
COMMITS = sorted(path.name.removesuffix(".tar.xz") for path in FOLDER.glob("*.tar.xz"))


def unpack(commit, folder):
    """A run names its model by an absolute path, which is all that is changed here."""
    with tarfile.open(FOLDER / f"{commit}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    for path in folder.rglob("*.json*"):
        path.write_text(path.read_text().replace(HOME, str(folder)))
    return folder
