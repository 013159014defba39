from tests.simulated_gpu import attention, liger, nccl, ops, runtime

for part in (ops, attention, runtime, nccl, liger):
    part.install()
