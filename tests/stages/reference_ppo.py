"""One episode of PPO in plain torch, a sample at a time. It shares no code with Rota."""

import torch


def logprobs_and_entropy(model, prompt, response, temperature):
    logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    distribution = torch.distributions.Categorical(logits=logits / temperature)
    return distribution.log_prob(torch.tensor(response)), distribution.entropy()


def values(critic, prompt, response):
    hidden = critic.base_model(torch.tensor([prompt + response])).last_hidden_state
    return critic.score(hidden)[0, len(prompt) - 1 : -1, 0]


def ppo_episode(
    policy, reference, critic, samples, scores, *, temperature, kl_coef, gamma, lam, entropy_coef, epochs, adam
):
    """Trains `policy` and `critic` in place. Gives advantages, returns, and each step's loss and gradient norm."""
    old_logprobs, old_values, advantages = [], [], []
    with torch.no_grad():
        for sample, score in zip(samples, scores, strict=True):
            logprobs = logprobs_and_entropy(policy, *sample, temperature)[0]
            rewards = -kl_coef * (logprobs - logprobs_and_entropy(reference, *sample, temperature)[0])
            rewards[-1] += score
            value = [*values(critic, *sample), 0.0]
            running, backwards = 0.0, []
            for t in reversed(range(len(rewards))):
                running = rewards[t] + gamma * value[t + 1] - value[t] + gamma * lam * running
                backwards.append(running)
            old_logprobs += logprobs
            old_values += value[:-1]
            advantages += reversed(backwards)
    old_logprobs, old_values, advantages = map(torch.stack, (old_logprobs, old_values, advantages))
    returns = advantages + old_values
    advantages = (advantages - advantages.mean()) / advantages.std(correction=0)

    def policy_loss():
        outputs = [logprobs_and_entropy(policy, *sample, temperature) for sample in samples]
        logprobs, entropy = map(torch.cat, zip(*outputs, strict=True))
        ratio = (logprobs - old_logprobs).exp()
        return (torch.max(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2)) - entropy_coef * entropy).mean()

    def value_loss():
        new = torch.cat([values(critic, *sample) for sample in samples])
        clipped = old_values + (new - old_values).clamp(-0.2, 0.2)
        return torch.max((new - returns) ** 2, (clipped - returns) ** 2).mean() / 2

    steps = {"policy": [], "value": []}
    for name, model, objective in (("policy", policy, policy_loss), ("value", critic, value_loss)):
        optimizer = torch.optim.Adam(model.parameters(), **adam)
        for _ in range(epochs):
            optimizer.zero_grad()
            loss = objective()
            loss.backward()
            steps[name].append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()))
            optimizer.step()
    return advantages, returns, steps
