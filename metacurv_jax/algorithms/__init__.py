"""Meta-learning methods, and the objectives that compute the outer loss of one task.

To add a method, add a row to `methods.METHODS`. If it needs a new outer loss, subclass
`objective.Objective`, as `leo` does. If it passes the outer gradient through the inner loop in a
new way, subclass `objective.OuterGradient`, as `reptile` does.
"""
