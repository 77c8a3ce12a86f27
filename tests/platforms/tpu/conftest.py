import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")  # read when JAX is first imported
