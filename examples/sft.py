"""The same as `trl-ext sft`, as a file for `accelerate launch`."""

from trl_ext.cli import load, run

main = load("sft").main

if __name__ == "__main__":
    run(main)
