"""Local task files for lm-eval, and a model that is sure enough of some texts to be right about them."""

import json

import yaml

WORDS = ["red", "green", "blue", "small", "cold", "round"]
CHOICE = {
    "output_type": "multiple_choice",
    "fewshot_split": "test",
    "num_fewshot": 2,
    "doc_to_text": "Q: {{question}}\nA:",
    "doc_to_choice": "choices",
    "doc_to_target": "label",
    "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
}
WRITING = {
    "output_type": "generate_until",
    "doc_to_text": "{{start}}",
    "doc_to_target": "{{last}}",
    "generation_kwargs": {"until": ["d sm", "\\n"], "max_gen_toks": 14},
    "filter_list": [
        {"name": "first-word", "filter": [{"function": "regex", "regex_pattern": "[a-z]+"}, {"function": "take_first"}]}
    ],
    "metric_list": [{"metric": "exact_match"}],
}
CLOZE = {
    "output_type": "loglikelihood",
    "doc_to_text": "{{start}}",
    "doc_to_target": " {{last}}",
    "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
}
ROLLING = {
    "output_type": "loglikelihood_rolling",
    "doc_to_text": "",
    "doc_to_target": "{{text}}",
    "metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
}
TASKS = {"choice": CHOICE, "writing": WRITING, "cloze": CLOZE, "rolling": ROLLING}


def write_task(folder, name, content):
    rows = [
        {
            "question": f"What follows {word}?",
            "choices": WORDS[:3],
            "label": number % 3,
            "start": f"{WORDS[number - 1]} {word}",
            "last": WORDS[(number + 1 + number % 2) % 6],  # every other one is not what the model has learnt
            "text": " ".join(WORDS[number:] + WORDS * number),
        }
        for number, word in enumerate(WORDS)
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    data = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(data | content))
    return folder / f"{name}.yaml"


def write_model(folder):
    """A Llama that has learnt to repeat `WORDS`. Its tokenizer adds BOS, and so does its template."""
    import torch
    from tokenizers.processors import TemplateProcessing
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from stages.model_files.random_models import random_model

    source = random_model("random:llama")
    tokenizer, model = AutoTokenizer.from_pretrained(source), AutoModelForCausalLM.from_pretrained(source)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template
    ids = torch.tensor(tokenizer([" ".join(WORDS[start:] + WORDS[:start]) for start in range(6)])["input_ids"])
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(80):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
