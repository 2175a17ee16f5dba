"""What the families of methods share: training, the pooled fit, optimisers and episodes."""
