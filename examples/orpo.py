"""The same as `trl-ext orpo`, as a file for `accelerate launch`."""

from trl_ext.cli import load, run

main = load("orpo").main

if __name__ == "__main__":
    run(main)
