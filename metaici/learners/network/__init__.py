"""The learner of `Network`: minibatches of multi-step error, and adaptation by least squares."""
