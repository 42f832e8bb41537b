"""Holds Rota's engines to transformers on one architecture."""

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from stages.batch import Batch
from stages.engines.base import Outputs
from stages.model_files.folders import model_folder
from tests.engines.support import assert_close, batch_of, loss_for, make, sample, train, weights_of
from tests.models.tiny import load_whole

TOLERANCE = 1e-4
RANDOM = np.random.default_rng(0)
PROMPTS = [RANDOM.integers(4, 260, length) for length in (9, 1, 14, 9)]
RESPONSES = [RANDOM.integers(4, 260, length) for length in (3, 11, 1, 7)]
TEXTS = Batch({"prompt": ("Why rain? ", "Hi"), "response": ("Clouds.", " there, and goodbye")})


@torch.no_grad()
def logprobs_by_transformers(model, prompts, responses):
    """Each row alone."""
    rows = []
    for prompt, response in zip(prompts, responses, strict=True):
        ids = torch.tensor(np.concatenate([prompt, response]))[None].long()
        logits = model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1].float()
        rows.append(logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0])
    return torch.cat(rows).numpy()


def reference_gradients(path, batch, temperature):
    """One row at a time, with no padding, packing or chunks."""
    model = load_whole(model_folder(str(path)))
    chosen, entropies = [], []
    for prompt, response in zip(batch["prompt_ids"], batch["response_ids"], strict=True):
        logits = (
            model(input_ids=torch.tensor([[*prompt, *response]]), use_cache=False).logits[0, len(prompt) - 1 : -1]
            / temperature
        )
        distribution = torch.distributions.Categorical(logits=logits)
        chosen.append(distribution.log_prob(torch.tensor(response)))
        entropies.append(distribution.entropy())
    outputs = Outputs(torch.cat(chosen), torch.cat(entropies))
    loss_for(batch)(batch, outputs)[0].backward()
    return outputs.logprobs.detach().numpy(), {name: parameter.grad for name, parameter in model.named_parameters()}


def sft_loss(trainer):
    """Takes a step, and gives the loss from before it."""
    count = sum(map(len, RESPONSES))
    result = trainer.step(batch_of(PROMPTS, RESPONSES), lambda _, outputs: (-outputs.logprobs.sum() / count, {}))
    assert result.grad_norm > 0
    return result.loss


def tensor_names(folder):
    return {name for file in folder.glob("*.safetensors") for name in load_file(file)}


def check_policy(folder, model, lora):
    """SFT's loss, and the export as transformers reads it back."""
    trainer, export = make("trainer", folder, lora=lora, gradient_checkpointing=True), folder.with_name("export")
    before = logprobs_by_transformers(model, PROMPTS, RESPONSES)
    assert abs(sft_loss(trainer) + before.mean()) < TOLERANCE
    trained = trainer.logprobs(batch_of(PROMPTS, RESPONSES), 1.0).values
    assert abs(trained - before).max() > 10 * TOLERANCE
    trainer.export(export)
    assert tensor_names(export) == tensor_names(folder)
    assert {file.name for file in export.iterdir()} >= {file.name for file in folder.iterdir()}
    reloaded, report = load_whole(export, output_loading_info=True)
    assert not report["missing_keys"]
    assert_close(trained.copy(), logprobs_by_transformers(reloaded.eval(), PROMPTS, RESPONSES), TOLERANCE)
    receiver = make("frozen", folder)
    receiver.receive_weights(trainer.weight_buckets(), 1)
    assert_close(receiver.logprobs(batch_of(PROMPTS, RESPONSES), 1.0), trained.copy(), TOLERANCE)


def check_sampler(folder, model):
    sampler = make("sampler", folder)
    sampler.chat.stop_ids = list(range(2, 30))  # so that rows end at different times
    generated = sample(sampler, PROMPTS * 2, max_new_tokens=10)
    expected = logprobs_by_transformers(model, PROMPTS * 2, list(generated.response_ids))
    assert_close(generated.logprobs, expected, TOLERANCE)
    return sampler.batching or "packed"


def check_critic(folder, lora):
    trainer, copy, batch = (
        make("trainer", folder, "value", lora=lora),
        make("frozen", folder, "value"),
        batch_of(PROMPTS, RESPONSES),
    )
    assert train(trainer).grad_norm > 0
    copy.receive_weights(trainer.weight_buckets(), 1)
    alone = np.concatenate([copy.values(batch.select([row])).values for row in range(len(batch))])
    assert_close(trainer.values(batch), alone, TOLERANCE)


def check_reward(folder, model):
    """A reward model is trained from the policy, exported, and read again by Rota and by transformers."""
    trainer, export = make("trainer", folder, "score"), folder.with_name("reward")
    train(trainer)
    trainer.export(export)
    scores = make("frozen", export, "score").scores(TEXTS)
    assert_close(scores, trainer.scores(TEXTS), TOLERANCE)
    pairs = zip(TEXTS["prompt"], TEXTS["response"], strict=True)
    rows = [torch.tensor([[*trainer.chat.tokenizer(prompt + response)["input_ids"], 2]]) for prompt, response in pairs]
    with torch.no_grad():
        if type(model.config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            classifier = load_whole(export, transformers.AutoModelForSequenceClassification)
            expected = [classifier(input_ids=ids, use_cache=False).logits.item() for ids in rows]
        else:  # transformers has no such class, so its body and the stored head stand for one
            body, head = load_whole(export, transformers.AutoModel), weights_of(trainer)["score.weight"][0]
            expected = [float(body(input_ids=ids, use_cache=False).last_hidden_state[0, -1] @ head) for ids in rows]
    assert_close(scores, np.array(expected, np.float32), TOLERANCE)
