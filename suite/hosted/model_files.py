"""Opening the files of any model."""

from pathlib import Path

from suite.models.architecture import Architecture
from suite.models.families import read_architecture
from suite.models.hub import weight_files
from suite.models.traced import TracedArchitecture
from suite.weights.files import WeightFiles


def open_weights(folder: Path, architecture: Architecture) -> WeightFiles:
    """The weights that the folder holds, by the names in `architecture.shapes()`."""
    if not isinstance(architecture, TracedArchitecture):
        files = WeightFiles(weight_files(folder))
        if not any(name.endswith("experts.down_proj") for name in files):
            return files
        architecture = read_architecture(folder, traced=True)  # for its stacked experts
    from suite.hosted.published import PublishedFiles  # seconds of imports, which the hand-written layers do without

    assert isinstance(architecture, TracedArchitecture)
    return PublishedFiles(folder, architecture)
