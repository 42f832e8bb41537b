# Rota's deployments for a team's Prefect server. Workers need only Rota installed.
#
#   prefect work-pool create rota --type process
#   prefect deploy --all --no-prompt --prefect-file deployments/prefect.yaml
#   prefect worker start --pool rota --limit 1
#
# Runs go to the worker's ROTA_RUNS_FOLDER, or else to its ~/rota-runs. A relative folder in a form starts there.
name: rota

# The flows come from the installed package, so there is no code to fetch.
pull:
  - prefect.deployments.steps.set_working_directory: {directory: "."}

definitions:
  train: &train
    entrypoint: flows.ui.deployed.train
    enforce_parameter_schema: false  # the form sends null for an empty field; the flow checks for itself
    work_pool: &pool {name: rota}

deployments:
  # Prefect crashes a run that lacks a required parameter, before the flow can say which field is empty.
  - {<<: *train, name: resume, entrypoint: flows.ui.deployed.resume, parameters: {run_dir: ""}}
  - {<<: *train, name: fork, entrypoint: flows.ui.deployed.fork, parameters: {run_dir: "", new_dir: ""}}
  - {<<: *train, name: recipe, entrypoint: flows.ui.deployed.recipe}
  - {<<: *train, name: bench_grpo, parameters: {experiment: bench_grpo}}
  - {<<: *train, name: bench_ppo, parameters: {experiment: bench_ppo}}
  - {<<: *train, name: calculator, parameters: {experiment: calculator}}
  - {<<: *train, name: calculator_sft, parameters: {experiment: calculator_sft}}
  - {<<: *train, name: circles, parameters: {experiment: circles}}
  - {<<: *train, name: code, parameters: {experiment: code}}
  - {<<: *train, name: code_gpu, parameters: {experiment: code_gpu}}
  - {<<: *train, name: distill, parameters: {experiment: distill}}
  - {<<: *train, name: dpo, parameters: {experiment: dpo}}
  - {<<: *train, name: evaluate, parameters: {experiment: evaluate}}
  - {<<: *train, name: geometry3k, parameters: {experiment: geometry3k}}
  - {<<: *train, name: grpo, parameters: {experiment: grpo}}
  - {<<: *train, name: gsm8k, parameters: {experiment: gsm8k}}
  - {<<: *train, name: gsm8k_calculator, parameters: {experiment: gsm8k_calculator}}
  - {<<: *train, name: llama70b, parameters: {experiment: llama70b}}
  - {<<: *train, name: llama8b, parameters: {experiment: llama8b}}
  - {<<: *train, name: long_context, parameters: {experiment: long_context}}
  - {<<: *train, name: lora_24gb, parameters: {experiment: lora_24gb}}
  - {<<: *train, name: mixture, parameters: {experiment: mixture}}
  - {<<: *train, name: online_dpo, parameters: {experiment: online_dpo}}
  - {<<: *train, name: qwen3_moe, parameters: {experiment: qwen3_moe}}
  - {<<: *train, name: reinforce_pp, parameters: {experiment: reinforce_pp}}
  - {<<: *train, name: reward_model, parameters: {experiment: reward_model}}
  - {<<: *train, name: rloo, parameters: {experiment: rloo}}
  - {<<: *train, name: sentiment, parameters: {experiment: sentiment}}
  - {<<: *train, name: sft, parameters: {experiment: sft}}
  - {<<: *train, name: tiny, parameters: {experiment: tiny}}
