"""The data that every stage shares: recipes, candidates, targets, rules. It opens no file."""
