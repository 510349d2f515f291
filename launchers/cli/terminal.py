"""The command's standard output."""

import os
import stat
import subprocess


def say(value: object) -> None:
    """Paths and settings are the user's text, and must not steer the terminal."""
    from suite.telemetry.display import printable

    print(printable(str(value)), flush=True)


def outlast_readers() -> None:
    """Keep a reader that leaves, as `head` does, from breaking a print of this process or of users' code in another."""
    pipes: dict[int, list[int]] = {}  # after 2>&1 both descriptors are one pipe
    for descriptor in (1, 2):
        if stat.S_ISFIFO((found := os.fstat(descriptor)).st_mode):
            pipes.setdefault(found.st_ino, []).append(descriptor)
    for descriptors in pipes.values():
        reading, writing = os.pipe()
        relay = ["/bin/sh", "-c", "trap '' TERM USR1 USR2; cat; exec cat >/dev/null"]
        subprocess.Popen(relay, stdin=reading, stdout=descriptors[0], stderr=subprocess.DEVNULL, start_new_session=True)
        for descriptor in descriptors:
            os.dup2(writing, descriptor)
        os.close(reading)
        os.close(writing)
