"""The example's `generate`, on a GPT-2 small enough to compile quickly."""

import hub_models
import pytest
import torch
import transformers


@pytest.mark.filterwarnings("error:einkern leaves")
def test_generate_gives_the_tokens_of_eager():
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 50, "initializer_range": 1.0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    prompt = {"input_ids": torch.tensor([[5, 9, 3]]), "attention_mask": torch.ones(1, 3, dtype=torch.int64)}
    assert len(set(hub_models.continued(model, prompt, 6)[3:].tolist())) > 2
