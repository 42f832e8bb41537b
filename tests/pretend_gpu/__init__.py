"""A pretend GPU, on which Rota's CUDA branches run on a CPU with real numbers. docs/gpu.md describes it.

It replaces parts of torch, so it lives only in processes that are started with `PretendMachine.environment()`.
"""
