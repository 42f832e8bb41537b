# NCCL and gloo choose for themselves.
{}
