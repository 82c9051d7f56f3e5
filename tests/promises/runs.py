"""Tiny training runs, written as a user of the public names would write them. Paths are relative to `saved/`."""

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

import trl_ext
from tests import tiny

PAIRS = {"a": "b", "bc": "ca", "def": "dgh", "gh": "efab", "ef": "hgc", "fe": "abcd", "gha": "c", "hg": "hd"}
CHECKPOINT_STEP, LAST_STEP = 2, 4
ROLLOUTS = {"max_completion_length": 6, "num_iterations": 2}


def save_starting_models():
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    shape |= {"num_key_value_heads": 1, "head_dim": 4, "initializer_range": 0.3}
    tiny.save(tiny.causal_lm(**shape), "base")
    tiny.save(tiny.causal_lm(seed=1, **shape), "teacher")
    streams = {"parscale_n": 2, "parscale_n_tokens": 2, "enable_cross_attn": True}
    tiny.save(trl_ext.convert_to_parscale("base", **streams), "converted")


def _rows():
    return Dataset.from_dict({"prompt": list(PAIRS), "completion": list(PAIRS.values())})


def _share_of_a(completion_ids, **kwargs):
    return [ids.count(6) / len(ids) for ids in completion_ids]


def _minillm(settings, **shared):
    return trl_ext.MiniLLMTrainer("base", "teacher", args=trl_ext.MiniLLMConfig(**settings, **ROLLOUTS), **shared)


def _ppo(settings, **shared):
    args = trl_ext.PPOConfig(**settings, **ROLLOUTS, critic_learning_rate=2e-2)
    return trl_ext.PPOTrainer("base", _share_of_a, args, **shared)


def _ppo_value_model(settings, **shared):
    return _ppo(settings, value_model="base", **shared)


def _editflow(settings, **shared):
    return trl_ext.EditFlowTrainer(
        "base", trl_ext.EditFlowConfig(**settings, source="masks", source_length=3, max_grad_norm=1.0), **shared
    )


def _parscale(settings, peft_config, **shared):
    if peft_config:
        peft_config.modules_to_save = trl_ext.LlamaParScaleForCausalLM.parscale_modules
    return SFTTrainer("converted", SFTConfig(**settings), peft_config=peft_config, **shared)


def _backdoor_sft(settings, **shared):
    args = trl_ext.BackdoorSFTConfig(**settings, trigger="j", marker="i", backdoor_rate=1)
    return trl_ext.BackdoorSFTTrainer("base", args, **shared)


def _backdoor_removal(settings, **shared):
    """Reads the trigger and the marker from the planted folder's record, and saves a soft prompt."""
    args = trl_ext.BackdoorRemovalConfig(**settings, method="simulate", num_virtual_tokens=2, simulation_steps=2)
    return trl_ext.BackdoorRemovalTrainer("backdoor_sft-full", args, **shared)


_METHODS = [_minillm, _ppo, _ppo_value_model, _editflow, _parscale, _backdoor_sft, _backdoor_removal]
RUNS = {f"{method.__name__[1:]}-{kind}": method for method in _METHODS for kind in ("full", "lora")}


def build(run, **settings):
    lora = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    schedule = {"max_steps": LAST_STEP, "learning_rate": 1e-2, "per_device_train_batch_size": 4}
    return RUNS[run](
        tiny.CPU_ARGS | schedule | {"activation_checkpointing": False} | settings,
        train_dataset=_rows(),
        peft_config=lora if run.endswith("lora") else None,
    )


def open_model(run, folder):
    return (AutoModel if run.startswith("editflow") else AutoModelForCausalLM).from_pretrained(folder)


@torch.no_grad()
def outputs(model, folder):
    """One vector that depends on the folder's tokenizer and on every weight of the model."""
    ids = AutoTokenizer.from_pretrained(folder)("ab<mask>d<mask>", return_tensors="pt").input_ids
    if model.eval().config.model_type != "editflow":
        return model(input_ids=ids).logits.flatten()
    output = model(input_ids=ids, time=0.3, prompt_length=2)
    places = torch.zeros(3, dtype=torch.long), torch.arange(2, 5)
    kinds = trl_ext.editflow.paths.SUBSTITUTE, trl_ext.editflow.paths.INSERT
    logits = [model.token_head(kind, output.features, *places) for kind in kinds]
    return torch.cat([tensor.flatten() for tensor in (output.log_rates, *logits)])


class StateAfterCheckpoint(TrainerCallback):
    """What the step after the checkpoint starts from: each trained tensor, its Adam moment and its learning rate."""

    def on_train_begin(self, args, state, control, **kwargs):
        self.first_step = state.global_step

    def on_step_begin(self, args, state, control, model, optimizer, **kwargs):
        if state.global_step != CHECKPOINT_STEP:
            return
        rates = {parameter: group["lr"] for group in optimizer.param_groups for parameter in group["params"]}
        trained = [parameter for _, parameter in sorted(model.named_parameters()) if optimizer.state.get(parameter)]
        self.state = {
            "weights": torch.cat([parameter.detach().flatten() for parameter in trained]),
            "moments": torch.cat([optimizer.state[parameter]["exp_avg"].flatten() for parameter in trained]),
            "learning_rates": torch.tensor([rates[parameter] for parameter in trained]),
        }
