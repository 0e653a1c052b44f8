"""`--cuda-graph-impl`: the forward and backward passes of all of a step's micro-batches, as one CUDA graph.

passes   runs them eagerly, or captures and replays them
outcome  what they leave behind, and whether two runs of them agree
step     proves a graph before it is trusted, and gives it up with one line otherwise
"""
