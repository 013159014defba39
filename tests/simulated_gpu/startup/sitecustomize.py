from tests.simulated_gpu import attention, fla, liger, nccl, ops, runtime

for part in (ops, attention, runtime, nccl, liger, fla):
    part.install()
