"""What Triton needs on a node to build kernels: a C compiler and Python's headers."""

import os
import shutil
import subprocess
import sys
import sysconfig


def compiler_problem() -> str | None:
    """What is missing, and the fix. It looks for a compiler where Triton does."""
    names = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    compiler = next(filter(None, map(shutil.which, names)), None)
    if compiler is None:
        return (
            f"No C compiler was found (looked for {' and '.join(names)}). "
            "Install gcc, load it with `slurm.modules`, or name one in the variable CC."
        )
    headers = sysconfig.get_path("include", "posix_prefix")
    command = [compiler, "-E", "-I", headers, "-x", "c", "-"]
    if subprocess.run(command, input=b"#include <Python.h>", capture_output=True).returncode:
        return (
            f"{compiler} cannot include Python.h from {headers}. Install Python's headers, such as the package "
            f"python3.{sys.version_info.minor}-dev, or use a Python from conda or uv, which brings them."
        )
    return None
