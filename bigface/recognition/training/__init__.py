"""Training a model: the plan, and the steps that execute it."""
