# @package _global_
# A Bradley-Terry reward model, trained on given pairs.
workflow:
  data: pairs
  stages:
    reward_update: {op: reward_update, model: reward}
  eval:
    reward: {op: score, model: reward}
    accuracy: {op: pair_accuracy}
  best: eval_accuracy
