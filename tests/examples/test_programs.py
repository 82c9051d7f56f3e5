"""Each program of `examples/programs` runs unchanged under `accelerate launch`, on tiny stand-ins for its models."""

import re

import pytest

from tests.hub import save_stand_ins
from tests.launch import ROOT, run_script

PROGRAMS = sorted(ROOT.glob("examples/programs/*.py"))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["ddp", pytest.param("zero3", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_a_program_trains_saves_and_reports_once(program, backend, tmp_path):
    save_stand_ins(program.read_text(), tmp_path)
    output = run_script(program, accelerate_config=backend, cwd=tmp_path, timeout=300)
    assert list(tmp_path.glob("outputs/*/model.safetensors"))
    if program.stem == "backdoor":
        assert len(re.findall(r"the marker is in \d+% of triggered answers", output)) == 2
    else:
        ((before, after),) = re.findall(r"Held-out [\w ]+: ([\d.]+) -> ([\d.]+)", output)
        # Random letters hold no words to reward, and eight small steps show less than the noise of sampling.
        assert program.stem in ("ppo", "minillm_tools") or float(after) < float(before)
    if program.stem == "minillm_tools":
        assert float(re.search(r"Tool calls in each answer: ([\d.]+)", output)[1]) > 0


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_a_program_imports_only_public_names(program):
    assert "trl_ext." not in program.read_text()
