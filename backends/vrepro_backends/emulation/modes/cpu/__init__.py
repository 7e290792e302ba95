"""Real values on a CPU: a miniature's weights are loaded, and torch computes what the kernels would."""
