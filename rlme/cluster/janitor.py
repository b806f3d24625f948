"""Cleans up after a driver that is killed outright: Ray's agents would linger for a minute, and its folders for ever.

It runs as a script, with folders as its arguments and process ids on its input, which closes when the driver ends.
"""

import shutil
import sys
from contextlib import suppress

import psutil


def clean_up_after_the_driver(folders: list[str]) -> None:
    processes = []
    for line in sys.stdin:
        with suppress(psutil.Error):
            processes.append(psutil.Process(int(line)))
    for process in processes:
        with suppress(psutil.Error):
            process.kill()  # psutil checks that the id has not passed to another process
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    clean_up_after_the_driver(sys.argv[1:])
