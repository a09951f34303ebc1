"""Our training and evaluation against stock TRL and transformers, in one run."""
