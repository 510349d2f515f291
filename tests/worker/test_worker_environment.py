import json
import os
import subprocess
import sys
from pathlib import Path

import msgspec

from suite.rpc.launcher import TICKET, Ticket, worker_log

REPORT_AT_TORCH = """
import json, os, sys

def report(event, arguments):
    if event == "import" and arguments[0] == "torch":
        print(json.dumps(dict(os.environ)), flush=True)
        os._exit(0)

sys.addaudithook(report)
from suite.worker import process
process.main()
"""


def test_the_environment_is_set_before_torch_is_imported(tmp_path):
    """The worker ends there, before it would connect."""
    ticket = Ticket("127.0.0.1", 0, "", "train", str(tmp_path), rank=0)
    given = {TICKET: msgspec.json.encode(ticket).decode(), "TMPDIR": str(tmp_path), "TRITON_CACHE_DIR": "/mine"}
    given |= {"PATH": "/nowhere", "PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, "-c", REPORT_AT_TORCH], env=given, check=True, timeout=120)

    seen = json.loads(worker_log(tmp_path, "train", 0).read_text())
    assert seen["TORCHINDUCTOR_CACHE_DIR"] == f"{tmp_path}/hetsuite-{os.getuid()}/inductor"
    assert seen["TRITON_CACHE_DIR"] == "/mine"
    assert seen["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"
    assert seen["PATH"] == f"{Path(sys.executable).parent}:/nowhere"
