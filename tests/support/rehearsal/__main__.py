"""`python -m support.rehearsal SETTINGS FOLDER MODULE ARGUMENT...` is `python -m MODULE ...`, rehearsed."""

import json
import runpy
import sys

from support.rehearsal.process import Settings, rehearsed

if __name__ == "__main__":
    settings, folder, *sys.argv = sys.argv[1:]
    with rehearsed(Settings(**json.loads(settings)), folder):
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
