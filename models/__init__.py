"""Pyro models and their components: priors, likelihoods, embeddings, encoders and hyperpriors."""
