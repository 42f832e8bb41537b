# @package _global_
# SmolLM2-135M learns what a tool call looks like. Under half of these dialogues have one. `calculator` goes on from here.
defaults:
  - override /workflow: sft

models:
  policy: {path: HuggingFaceTB/SmolLM2-135M-Instruct, optimizer: {lr: 2e-4, schedule: linear}}
runtime:
  data_path: builtin:calculator_dialogues
  num_episode: 6
  sample_per_episode: 48
  train_global_batch_size: 12
  train_micro_batch_size: 12
  keep_best: false
data:
  max_tokens: 128
  # The model's own template has no tools. The export keeps this one.
  chat_template: |-
    {% if tools %}<|im_start|>system
    Tools:{% for tool in tools %} {{ tool.function.name }}({{ tool.function.parameters.properties | join(', ') }}){% endfor %}<|im_end|>
    {% endif %}{% for message in messages %}<|im_start|>{{ message.role }}
    {{ message.content }}{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
    {% endif %}
