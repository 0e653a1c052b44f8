"""Choosing kernels. On a GPU, none runs in a model until it has matched the reference at the model's sizes.

case        what an operation needs of a kernel, and the trials that show it (`experts`, `rows`, `loss`)
comparison  runs the trials of one kernel
prover      has a `child` process do that, and keeps the verdicts in a `cache`
choice      takes the first candidate that passes on all ranks, and holds its name for a module
replay      the same trials inside a CUDA graph
audit       compares the experts with the reference again, in the middle of a run
"""
