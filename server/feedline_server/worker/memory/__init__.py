"""A worker's memory budgets, and what each loader and call takes of them."""
