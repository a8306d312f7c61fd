"""The intermediate representation: what lies between a TF1 graph and the source of its port."""
