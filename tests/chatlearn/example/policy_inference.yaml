includes: [policy_shared.yaml]
temperature: 1.0
top_k: -1
top_p: ${policy_top_p:1.0}
