# SmolLM2-135M learns what a tool call looks like by SFT, and then three tasks at once by GRPO.
steps:
  sft:
    experiment: calculator_sft
  grpo:
    experiment: mixture
    models.policy.path: ${steps.sft.export}
