"""The same as `trl-ext reward-model`, as a file for `accelerate launch`."""

from trl_ext.cli import load, run

main = load("reward-model").main

if __name__ == "__main__":
    run(main)
