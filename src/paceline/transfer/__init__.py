"""How a trainer's tensors reach a worker: by broadcast or by CUDA IPC, packed or one by one."""
