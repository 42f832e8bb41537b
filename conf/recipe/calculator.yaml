# SmolLM2-135M learns what a tool call looks like by SFT, and then to use its calculator by GRPO.
steps:
  sft:
    experiment: calculator_sft
  grpo:
    experiment: calculator
    models.policy.path: ${steps.sft.export}
