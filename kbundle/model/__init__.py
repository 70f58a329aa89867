"""What every stage agrees on: candidates, targets, rules and the files that users keep."""
