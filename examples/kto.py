"""The same as `trl-ext kto`, as a file for `accelerate launch`."""

from trl_ext.cli import load, run

main = load("kto").main

if __name__ == "__main__":
    run(main)
