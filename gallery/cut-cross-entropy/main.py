"""A language model's loss and its gradients, with no matrix of logits."""

import torch
from cut_cross_entropy import linear_cross_entropy

embeddings = torch.randn(2, 64, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
classifier = torch.randn(1024, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
labels = torch.randint(1024, (2, 64), device="cuda")
linear_cross_entropy(embeddings, classifier, labels, shift=True).backward()
