"""The same as `trl-ext editflow-brackets`, as a file for `accelerate launch`."""

from trl_ext.cli import run
from trl_ext.scripts.editflow_brackets import main

if __name__ == "__main__":
    run(main)
