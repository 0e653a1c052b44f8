"""The terms in which a part of a model states what its shapes cannot tell: FLOPs, saved and exchanged bytes.

cost      a `Cost`, how costs add up, and `cost_of`, which asks a part for its `planned_cost`
scenario  the layout, micro-batch and device that a cost is for
pieces    the costs of linear layers, norms and ring collectives
miniature helps a part state its `miniature_settings`
"""
