includes: [base.yaml]
pretrain_or_model: ${reward_model_path:distilbert/distilbert-base-uncased-finetuned-sst-2-english}
label: ${reward_label:POSITIVE}
