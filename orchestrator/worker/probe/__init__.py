"""The probe: small linear sketches of a run's tensors. docs/method.md explains them."""
