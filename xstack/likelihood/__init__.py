"""Static-sky removal, and the likelihood images psi and phi."""
