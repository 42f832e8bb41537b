# RDMA over Converged Ethernet. The traffic class and service level choose the switch queue, which must be the
# one with priority flow control. These two are common choices; ask your site for its own.
# NCCL_IB_GID_INDEX stays unset: since 2.21, NCCL finds the index itself.
env:
  NCCL_IB_DISABLE: 0
  NCCL_IB_TC: 106
  NCCL_IB_SL: 3
