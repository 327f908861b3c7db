"""Pretrained models from the Hugging Face hub, unchanged but for one line: `torch.compile(backend="einkern")`.

    python examples/hub_models.py [classify] [embed] [generate] [fine_tune]

Each part checks its answer against eager PyTorch, and prints both times. The weights, 700 MB in all, are downloaded.
"""

import copy
import sys
import time

import torch
import transformers
from skimage import data, transform

import einkern as ek

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["A cat sleeps on the sofa.", "The kitten is napping on a couch.", "Interest rates rose again in March."]
REVIEWS = {
    "A delight from start to finish.": 1,
    "I would watch it again tomorrow.": 1,
    "Warm, funny and beautifully acted.": 1,
    "Two hours that I will never get back.": 0,
    "The plot makes no sense at all.": 0,
    "Dull, loud and far too long.": 0,
}


def race(ours, theirs):
    """Both results. The first call compiles."""
    results, seconds = [], []
    for call in (ours, ours, theirs, theirs):
        start = time.perf_counter()
        results.append(call())
        seconds.append(time.perf_counter() - start)
    print(f"  first call {seconds[0]:.1f} s, then {1e3 * seconds[1]:.0f} ms; eager takes {1e3 * seconds[3]:.0f} ms")
    return results[1], results[3]


@torch.no_grad()
def classify():
    """ResNet-50, with its batch norms folded into packed weights."""
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    fast = torch.compile(model, backend="einkern", options={"freeze": True})
    pixels = (transform.resize(data.chelsea(), (224, 224)) - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    image = torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1)[None]
    ours, theirs = race(lambda: fast(image).logits, lambda: model(image).logits)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
    print(" ", model.config.id2label[ours.argmax().item()])
    print(ek.profile(fast, image))


@torch.no_grad()
def embed():
    """MiniLM, with one compile for every batch and length."""
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(ENCODER),
        transformers.AutoModel.from_pretrained(ENCODER),
    )
    fast = torch.compile(model, backend="einkern", dynamic=True, options={"freeze": True})
    for sentences in (SENTENCES, [*SENTENCES, *REVIEWS]):
        batch = tokenizer(sentences, padding=True, return_tensors="pt")
        ours, theirs = race(lambda batch=batch: fast(**batch)[0], lambda batch=batch: model(**batch)[0])
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
    vectors = torch.nn.functional.normalize((ours * batch.attention_mask[..., None]).sum(1))
    for sentence, vector in zip(SENTENCES[1:], vectors[1:], strict=False):
        print(f"  {vector @ vectors[0]:5.2f} between {SENTENCES[0]!r} and {sentence!r}")


def generate():
    """GPT-2, greedily."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    print(" ", tokenizer.decode(continued(model, tokenizer("A compiler is a program that", return_tensors="pt"), 32)))


def continued(model, prompt, count):
    """`generate` calls the model's own `forward`, so that is what to compile: once for a prompt, once for a token."""
    fast = copy.deepcopy(model)
    fast.forward = torch.compile(fast.forward, backend="einkern", dynamic=True, options={"freeze": True})
    options = {"max_new_tokens": count, "do_sample": False, "pad_token_id": model.config.eos_token_id}
    ours, theirs = race(lambda: fast.generate(**prompt, **options), lambda: model.generate(**prompt, **options))
    assert torch.equal(ours, theirs)
    return ours[0]


def fine_tune(steps=12):
    """MiniLM with a new head, dropout and all, on a few made-up reviews."""
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=2).train()
    batch = transformers.AutoTokenizer.from_pretrained(ENCODER)(list(REVIEWS), padding=True, return_tensors="pt")
    labels, optimiser = torch.tensor(list(REVIEWS.values())), torch.optim.AdamW(model.parameters(), 2e-4)
    fast = torch.compile(model, backend="einkern")
    for step in range(steps):
        loss = fast(**batch, labels=labels).loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        print(f"  step {step + 1:2}: loss {loss.item():.3f}")
    assert torch.equal(model.eval()(**batch).logits.argmax(1), labels)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    parts = {part.__name__: part for part in (classify, embed, generate, fine_tune)}
    if unknown := set(sys.argv[1:]) - parts.keys():
        sys.exit(f"there is no part {', '.join(unknown)}; there are {', '.join(parts)}")
    for name in sys.argv[1:] or parts:
        print(f"{name}: {parts[name].__doc__}")
        parts[name]()
