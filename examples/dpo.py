"""The same as `trl-ext dpo`, as a file for `accelerate launch`."""

from trl_ext.cli import load, run

main = load("dpo").main

if __name__ == "__main__":
    run(main)
