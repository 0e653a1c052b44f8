import os

# Triton's kernels run on the CPU here. Triton reads this on import, and torch may import it at any time.
os.environ["TRITON_INTERPRET"] = "1"
