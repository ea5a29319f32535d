"""What a trainer saves: nudged checkpoints, and adapters in peft's layout."""

import copy
import json
import shutil
import warnings

import torch
from safetensors.torch import load_file, save_file

from latentserve.service.engine.engine import Engine
from latentserve.service.engine.request import Request
from tests.model.checkpoints import load_oracle
from tests.model.steps import assert_near, random_tokens


def changed(source, folder, change):
    """Copy a checkpoint, with `change(name, tensor)` in the place of each tensor."""
    shutil.copytree(source, folder)
    tensors = {name: change(name, tensor) for name, tensor in load_file(source / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def nudged(source, folder, by=1.05):
    return changed(source, folder, lambda _, tensor: tensor * by)


def write_adapter(source, folder, rank=4, scale=2, **settings):
    """Write a LoRA adapter. Returns it, and a checkpoint with `scale` times its product added in float64."""
    generator = torch.Generator().manual_seed(0)
    factors = {}
    is_tied = "lm_head.weight" not in load_file(source / "model.safetensors")

    def merged(name, tensor):
        left, right = (0.1 * torch.randn(rank, tensor.shape[axis], generator=generator) for axis in (0, -1))
        module = f"base_model.model.{name.removesuffix('.weight')}"
        if name.endswith(("q_proj.weight", "o_proj.weight", "up_proj.weight")):
            factors.update({f"{module}.lora_A.weight": right, f"{module}.lora_B.weight": left.T.contiguous()})
        elif "embed_tokens" in name and not is_tied:
            factors.update({f"{module}.lora_embedding_A": left, f"{module}.lora_embedding_B": right.T.contiguous()})
        else:
            return tensor
        return (tensor + scale * left.T.double() @ right.double()).float()

    whole = changed(source, folder / "merged", merged)
    (adapter := folder / "adapter").mkdir()
    save_file(factors, adapter / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": 8, "use_dora": False}
    (adapter / "adapter_config.json").write_text(json.dumps(config | settings))
    return adapter, whole


def trained(source, folder, seed=0, spread=0.1, **settings):
    """Have peft save an adapter whose trainable tensors have all moved, and return its model."""
    import peft  # a bare GPU host lacks it

    with torch.random.fork_rng(devices=[]), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(seed)
        model = peft.get_peft_model(copy.deepcopy(load_oracle(source)), peft.LoraConfig(**{"r": 4} | settings))
        for tensor in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            tensor += spread * torch.randn_like(tensor)
        model.save_pretrained(folder)
    return model.eval()


def assert_adapter_as_in_peft(base, adapter, peft_model):
    tokens = random_tokens(16)
    engine = Engine.load(str(base), dtype="float32", kv_cache_tokens=64, lora=[f"a={adapter}"])
    [answer] = engine.generate([Request(tokens, 0, prompt_logprobs=0, adapter="a")])
    with torch.no_grad():
        expected = peft_model(input_ids=torch.tensor([tokens])).logits[0].log_softmax(-1)
    assert_near(torch.tensor(answer.prompt_logprobs[1:]), expected[range(len(tokens) - 1), tokens[1:]])
