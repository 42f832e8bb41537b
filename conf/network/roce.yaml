# RDMA over Converged Ethernet. The traffic class and service level choose the switch queue, which must be the
# one with priority flow control. These two are common choices; ask your site for its own.
env:
  NCCL_IB_DISABLE: 0
  NCCL_IB_GID_INDEX: 3
  NCCL_IB_TC: 106
  NCCL_IB_SL: 3
