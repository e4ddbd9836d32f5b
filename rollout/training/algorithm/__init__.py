"""Advantages, losses and minibatches: what is learnt from a step's scored samples."""
