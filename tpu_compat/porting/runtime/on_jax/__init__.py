"""What a port for JAX gets beside, or in place of, the rest of `runtime`. Only tests import it."""
