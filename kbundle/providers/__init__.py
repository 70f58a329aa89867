"""The kinds of kernel. Each answers the stages' questions, and has its part in a workload."""
