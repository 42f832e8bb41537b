"""`make gpu-check`: the engines' checks and benchmark on this machine's GPU. docs/gpu.md describes it.

Only the modules in `on_gpu` import torch, and they run in child processes, so no fault can end the process that
prints the table.
"""
