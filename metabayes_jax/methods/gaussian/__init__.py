"""The methods whose prior is a Gaussian or a mixture of Gaussians."""
